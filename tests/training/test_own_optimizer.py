"""Any torch.optim class and any schedule follow plain torch, on any layout and through a resume, or are refused."""

import math
import runpy

import pytest
import torch

from isotrain.configs.schema import OptimizerConfig, TrainConfig
from isotrain.training.options.optimizers import check_named_code
from isotrain.training.schedule import learning_rate
from support import FSDP, assert_same_curve, column, e2e, metrics
from support.models import load_plain, save_tiny_model
from support.ranks import attempt, train
from support.reference import loss_sum, streamed_rows

TYPE, STYLE, OUT = "train.optimizer.type", "train.optimizer.lr_decay_style", "train.checkpoint.output_dir"
OWN = '''
import functools
import torch

with_momentum = functools.partial(torch.optim.SGD, momentum=0.9, dampening=0.5)
with_decay = functools.partial(torch.optim.AdamW, weight_decay=0.1)


class Counting(torch.optim.Optimizer):
    """Keeps a Python number, puts a new tensor in its state at every step, and adds a part at the second."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state["sum"] = state.get("sum", 0) + weight.grad
                weight -= group["lr"] * state["sum"] / len(range(state["count"]))
                if state["count"] > 1:
                    weight.lerp_(state.setdefault("slow", weight.clone()), 0.5)


class Forgetful(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.01 / self.steps
        super().step()


class Normalised(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad /= weight.grad.norm()
        super().step()


def steps_down(progress):
    return 1.0 if progress < 0.5 else 0.25

def rises(progress):
    return progress

def square_root(progress):
    return 1 - progress**0.5

def negative(progress):
    return 0.5 - progress

def broken(progress):
    return 1 / (0.5 - progress)
'''
ADAM = {"betas": [0.9, 0.95]}
DECAY = {"weight_decay": 0.1}
# Decay that is added to a gradient may cancel it. What is left is rounding, which a tiny eps would turn into a step.
COUPLED = DECAY | {"eps": 1e-5}
TWO_THEN_ONE = [(2, {}), (1, {}), (1, {})]
MANY = [
    (2, {FSDP + "fsdp_mode": "ddp"}),
    (4, {"train.accelerator.dp_replicate_size": 2}),
    (3, {FSDP + "offload": True}),
]


@pytest.fixture(scope="module")
def settings(settings):
    return settings | {"train.micro_batch_size": 4}


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


def plain_torch(source, settings, kind, **options):
    model = load_plain(source).train()
    groups = [{"params": [x for x in model.parameters() if (x.ndim > 1) == y]} for y in (True, False)]
    groups[1]["weight_decay"] = 0
    optimizer = kind(groups, lr=settings["train.optimizer.lr"], **options)
    steps = settings["train.max_steps"]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)
    lines = []
    for rows in streamed_rows(settings, steps):
        sums, counts = zip(*(loss_sum(model, document) for row in rows for document in row), strict=True)
        loss = sum(sums) / sum(counts)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        lines.append({"loss": loss.item(), "grad_norm": norm.item()})
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model, lines


@pytest.mark.parametrize(
    ("name", "lr", "options", "layouts"),
    [
        ("NAdam", 2e-3, ADAM, [(3, {}), (1, {})]),
        ("SGD", 0.3, DECAY, [(1, {}), (1, {})]),
        ("Counting", 0.3, {}, [(1, {}), (2, {}), (1, {})]),
        e2e("NAdam", 2e-3, ADAM | COUPLED, MANY),
        e2e("with_momentum", 0.3, DECAY, TWO_THEN_ONE),
        e2e("Adagrad", 2e-3, COUPLED, TWO_THEN_ONE),  # it makes its state before the first step
        e2e("ASGD", 0.3, DECAY, TWO_THEN_ONE),
        e2e("Rprop", 1e-4, {}, TWO_THEN_ONE),
    ],
)
def test_a_class_follows_plain_torch_with_clipping_through_resumes(name, lr, options, layouts, own, tiny, settings):
    """Each layout takes one step of the run."""
    kinds, run = runpy.run_path(own), own.parent / "run"
    settings = settings | {"train.optimizer.lr": lr, "train.max_steps": len(layouts)}
    settings |= {f"train.optimizer.{key}": value for key, value in options.items() if options is not ADAM}
    model, expected = plain_torch(tiny, settings, kinds.get(name) or getattr(torch.optim, name), **options)
    assert min(column(expected, "grad_norm")) > 1.5

    settings |= {TYPE: f"{own if name in kinds else 'torch.optim'}:{name}", "train.checkpoint.export_dtype": "fp32"}
    settings |= {"train.checkpoint.save_steps": 9, "train.time_limit_minutes": 1e-9}
    for ranks, changes in layouts:
        lines = train(settings | changes, run, ranks)
    assert_same_curve(lines, expected)
    start, ours = load_plain(tiny).state_dict(), load_plain(run / "model").state_dict()
    for key, theirs in model.state_dict().items():
        assert (ours[key] - theirs).norm() < 0.01 * (theirs - start[key]).norm(), key


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adamax", "RAdam", "Adadelta", "RMSprop"])
def test_torchs_other_classes_pass_the_check_on_shards_with_resumes(name):
    check_named_code(TrainConfig(optimizer=OptimizerConfig(type=f"torch.optim:{name}", weight_decay=0.1)))


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("qwen3_moe", {}, {"train.accelerator.ep_size": 2}),
        ("qwen3", {"model.lora.enable": True, "train.optimizer.lr_scales": ["lora_B=4"]}, {}),
        ("qwen3", {"train.precision": "bf16"}, {}),
    ],
)
def test_torchs_adamw_as_a_class_is_the_built_in_one(family, changes, layout, settings, tmp_path):
    settings = settings | changes | {"model.model_path": save_tiny_model(tmp_path / "source", family)}
    settings["train.max_steps"] = 3
    expected = train(settings, tmp_path / "built in")
    settings |= {TYPE: "torch.optim:AdamW", "train.checkpoint.save_steps": 9, "train.time_limit_minutes": 1e-9}
    for ranks, of_step in [(1, {}), (4 if layout else 2, layout), (1, {})]:
        lines = train(settings | of_step, tmp_path / "run", ranks)
    assert_same_curve(lines, expected, rtol=3e-2 if "train.precision" in changes else 1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("torch.optim:Adafactor", {}, "Adafactor"),
        ("torch.optim:Muon", {}, "Muon"),
        ("torch.optim:LBFGS", {}, "closure"),
        ("torch.optim:SparseAdam", {}, "dense"),
        ("torch.optim:Nadam", {}, "NAdam"),
        ("torch.nn:Linear", {}, "can't take a step"),
        ("OWN:Forgetful", {}, "after a resume"),
        ("OWN:Normalised", {}, "on shards"),
        ("torch.optim:SGD", {"train.optimizer.betas": [0.8, 0.9]}, "takes no betas"),
        ("torch.optim:SGD", {"train.bitwise": True}, "train.bitwise"),
        ("OWN:with_decay", {}, "norms and biases"),
        ("adamw", {STYLE: "math:cosine", "train.optimizer.lr_warmup_steps": 2}, "cosine"),
        ("adam", {}, "adamw"),
    ],
)
def test_a_class_that_would_go_wrong_is_refused_before_training(name, changes, words, own, settings):
    attempt(settings | changes | {TYPE: name.replace("OWN", str(own)), OUT: own.parent / "run"}).assert_refused(words)
    assert not (own.parent / "run" / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("name", "warmup", "factors"),
    [("steps_down", 0, [1, 1, 0.25, 0.25]), ("steps_down", 2, [0, 0.5, 1, 0.25]), ("rises", 0, [0, 0.25, 0.5, 0.75])],
)
def test_a_function_gives_the_schedule_after_the_warm_up(name, warmup, factors, own):
    config = OptimizerConfig(lr=2.0, lr_decay_style=f"{own}:{name}", lr_warmup_steps=warmup)
    assert [learning_rate(config, step, step / 4) / 2 for step in range(4)] == pytest.approx(factors)


def test_progress_never_rounds_below_zero_where_a_warm_up_ends(own):
    for warmup, steps in [(3, 1000), (100, 4900)]:
        config = OptimizerConfig(lr=1.0, lr_decay_style=f"{own}:square_root", lr_warmup_steps=warmup)
        assert learning_rate(config, warmup, warmup / steps) == 1.0


@pytest.mark.parametrize(("name", "words", "saved"), [("negative", "-0.25", 3), ("broken", "ZeroDivisionError", 2)])
def test_a_schedule_that_fails_loses_no_step_and_its_edit_is_noticed(name, words, saved, own, settings):
    settings = settings | {STYLE: f"{own}:{name}", "train.checkpoint.save_steps": 9, OUT: own.parent / "run"}
    attempt(settings, 2 if name == "broken" else 1).assert_refused(STYLE, words)
    assert column(metrics(own.parent / "run"), "lr")[0] == settings["train.optimizer.lr"] * (2 if saved == 2 else 0.5)
    assert (own.parent / f"run/checkpoints/global_step_{saved}").exists()
    own.write_text(OWN.replace("0.5 - progress", "1.5 - progress"))
    attempt(settings).assert_refused("own.py", "load_path")
