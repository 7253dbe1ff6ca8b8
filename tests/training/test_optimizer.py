import pytest
import torch
import transformers

from isotrain.configs.schema import OptimizerConfig
from isotrain.training.options.optimizers import orthogonalize
from isotrain.training.schedule import learning_rate
from support import FSDP, assert_same_curve, e2e
from support.models import load_plain, save_tiny_model
from support.ranks import train
from support.reference import LR, loss_sum, streamed_rows

MUON = {"train.optimizer.type": "muon", "train.optimizer.weight_decay": 0.5}


@pytest.mark.parametrize("warmup", [{"lr_warmup_steps": 10}, {"lr_warmup_ratio": 0.2}])
@pytest.mark.parametrize(
    ("style", "name", "extra"),
    [
        ("constant", "constant_with_warmup", None),
        ("linear", "linear", None),
        ("cosine", "cosine", None),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 8, "decay_type": "linear"}),
    ],
)
def test_schedules_are_those_of_transformers(style, name, extra, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (theirs,) = transformers.get_scheduler(name, optimizer, 10, 50, extra).lr_lambdas
    config = OptimizerConfig(lr=2.0, lr_decay_style=style, **warmup)
    assert [learning_rate(config, step, step / 50) for step in range(50)] == pytest.approx(
        [2 * theirs(x) for x in range(50)]
    )


def test_the_decay_ends_at_lr_min():
    assert learning_rate(OptimizerConfig(lr=1.0, lr_min=0.1), 10, 1.0) == pytest.approx(0.1)


@pytest.mark.parametrize("shape", [(16, 40), (40, 16), (3, 8, 20)])
def test_orthogonalising_keeps_the_directions_and_levels_the_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    values = u.mT @ orthogonalize(matrix, torch.float32) @ vh.mT
    diagonal = values.diagonal(dim1=-2, dim2=-1)
    torch.testing.assert_close(values, diagonal.diag_embed(), atol=1e-4, rtol=0)
    assert 0.6 < diagonal.min() <= diagonal.max() < 1.3


def test_muon_moves_the_weights_as_torchs_does(tiny, settings, tmp_path):
    train(settings | MUON | {"train.optimizer.lr_decay_style": "constant"}, tmp_path)
    model = load_plain(tiny)
    hidden = [x for x in model.model.layers.parameters() if x.ndim == 2]
    rest = [
        {"params": [model.lm_head.weight], "weight_decay": 0.5},
        {"params": [x for x in model.parameters() if x.ndim == 1]},
    ]
    optimizers = [
        torch.optim.Muon(hidden, lr=LR, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=LR, betas=(0.9, 0.95), weight_decay=0),
    ]
    for rows in streamed_rows(settings, 4):
        sums, counts = zip(*(loss_sum(model, document) for row in rows for document in row), strict=True)
        (sum(sums) / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    start, ours = load_plain(tiny).state_dict(), load_plain(tmp_path / "model").state_dict()
    for name, theirs in model.state_dict().items():  # torch's iterates in bf16
        assert (ours[name] - theirs).norm() < 0.05 * (theirs - start[name]).norm(), name


DDP, OFFLOAD = {FSDP + "fsdp_mode": "ddp"}, {FSDP + "offload": True}


@pytest.mark.parametrize(
    ("family", "layouts"),
    [("qwen3_moe", [(3, {}), (2, DDP), (1, OFFLOAD)]), e2e("qwen3", [(2, {}), (3, OFFLOAD), (1, {})])],
)
def test_muon_gives_one_curve_on_any_layout_and_resumes(family, layouts, settings, tmp_path):
    """Each layout takes one step of the run."""
    source = save_tiny_model(tmp_path / "source", family)
    settings = settings | MUON | {"model.model_path": source, "train.max_steps": len(layouts)}
    settings["train.micro_batch_size"] = 4
    lines = train(settings, tmp_path / "one")
    settings |= {"train.checkpoint.save_steps": 9, "train.time_limit_minutes": 1e-9}
    for ranks, changes in layouts:
        pieces = train(settings | changes, tmp_path / "pieces", ranks)
    assert_same_curve(pieces, lines)
