"""Groups and targets follow what a layer is, and what isn't known to work is refused."""

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from isotrain.configs import Config, UserError, load_config
from isotrain.data import TextEncoder
from isotrain.parallel import build_mesh, start_world
from isotrain.tasks import train_text
from isotrain.training import set_up
from support import SAMPLE, e2e, flags, metrics
from support.models import edit_json, load_plain, logits_of, save_tiny_model, store_weights, stored_weights
from support.ranks import attempt, spawn, train

OUT = "train.checkpoint.output_dir"
LORA = {"model.lora.enable": True}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8, "mamba_d_ssm": 64}
RECURRENT = {
    "mamba": {"state_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "use_mamba_kernels": False},
    "falcon_h1": MAMBA_2,
    "nemotron_h": {"hybrid_override_pattern": "M*", "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 1},
    "lfm2": {},
}


@pytest.fixture(scope="module")
def settings(settings):
    return settings | {"train.micro_batch_size": 4}


@pytest.mark.parametrize("family", ["jamba", "lfm2", e2e("mamba")])
def test_only_matrices_get_muon_and_weight_decay(family, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family, **RECURRENT[family])
    settings = settings | {"model.model_path": source, "train.optimizer.type": "muon", "train.max_steps": 1}
    settings["train.global_batch_size"] = 1
    train(settings | {"train.checkpoint.save_steps": 1}, tmp_path / "plain")
    train(settings | {"train.optimizer.weight_decay": 10}, tmp_path / "decayed")
    plain, decayed = (load_plain(tmp_path / run / "model").state_dict() for run in ("plain", "decayed"))
    state = load_file(tmp_path / "plain/checkpoints/global_step_1/rank-00000.safetensors")
    for name, tensor in plain.items():
        is_matrix = tensor.ndim > 1 and not name.endswith("A_log")
        assert torch.equal(tensor, decayed[name]) != is_matrix, name
        is_hidden = (
            is_matrix and ".layers." in name and not name.endswith(("conv1d.weight", "conv.weight", "router.weight"))
        )
        assert (f"optimizer.{name}.momentum" in state) == is_hidden, name


@pytest.mark.parametrize("field", ["compression_config", "a_name_that_nobody_knows"])
def test_quantised_weights_are_refused(field, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source")
    key = "model.layers.0.mlp.up_proj.weight"
    codes = (stored_weights(source)[key] * 100).to(torch.int8)
    store_weights(source, stored_weights(source) | {key: codes, f"{key}_scale": torch.tensor([0.01])})
    edit_json(source / "config.json", **{field: {"format": "int-quantized"}})
    attempt(settings | {"model.model_path": source, OUT: tmp_path / "run"}).assert_refused("is quantised")


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("jamba", "nf4"),
        ("mamba", None),
        e2e("falcon_h1", None),
        e2e("nemotron_h", None),
    ],
)
def test_the_default_targets_work_on_recurrent_models_and_all_learn(family, quantize, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family, **RECURRENT[family])
    settings = settings | {"train.max_steps": 2, "train.global_batch_size": 1}
    train(settings | LORA | {"model.model_path": source, "model.lora.quantize": quantize}, tmp_path / "run")
    adapter = load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    assert any("in_proj" in key for key in adapter) and all(x.any() for x in adapter.values())
    adapted = peft.PeftModel.from_pretrained(load_plain(source), tmp_path / "run/adapter")
    torch.testing.assert_close(logits_of(adapted), logits_of(load_plain(tmp_path / "run/model")), atol=1e-3, rtol=0)


@pytest.mark.parametrize("ranks", [1, e2e(2)])
def test_a_target_that_cannot_learn_is_refused(ranks, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", "jamba", **RECURRENT["jamba"])
    changes = {"model.model_path": source, "model.lora.target_modules": ["in_proj", "dt_proj"], OUT: tmp_path / "run"}
    attempt(settings | LORA | changes, ranks).assert_refused("never calls dt_proj", "[in_proj]")


@pytest.mark.parametrize("field", ["use_bdlora", "velora_config", "from_next_year"])
def test_an_unknown_kind_of_adapter_is_refused(field, tiny, settings, tmp_path):
    peft.get_peft_model(load_plain(tiny), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", **{field: {"nblocks": 2}})
    changes = {"model.lora.adapter_path": tmp_path, OUT: tmp_path / "run"}
    attempt(settings | LORA | changes).assert_refused("not plain LoRA", field)


def test_pairs_are_refused_where_one_answers_length_would_change_the_others_rope(settings, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    source = save_tiny_model(tmp_path / "source", "phi3", original_max_position_embeddings=24, rope_parameters=rope)
    changes = {"model.model_path": source, "data.train_path": SAMPLE / "pairs.jsonl", "dpo.loss_type": "simpo"}
    attempt(settings | changes | {OUT: tmp_path / "run"}, task="dpo").assert_refused("beyond 24 tokens", "max_seq_len")


def noting_wandbs_names(argv):
    import wandb

    def init(project, name, **_):
        print(f"{project} / {name}", flush=True)
        raise RuntimeError

    wandb.init = init
    train_text.main(argv)


@pytest.mark.parametrize(
    ("given", "expected"), [({}, "lab / first"), ({"train.wandb.project": "isotrain"}, "isotrain / first")]
)
def test_wandbs_variables_apply_unless_the_recipe_sets_the_key(given, expected, settings, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "lab")
    monkeypatch.setenv("WANDB_NAME", "first")
    argv = flags(settings | given | {"train.wandb.enable": True, "train.max_steps": 1, OUT: tmp_path})
    assert expected in spawn(1, noting_wandbs_names, argv).output


@pytest.mark.parametrize(
    ("typed", "prompts"),
    [
        ("[INST] Hi, who are you? [/INST]", ["[INST] Hi, who are you? [/INST]"]),
        ('["[INST] Hi, you [/INST]", "a ] b"]', ["[INST] Hi, you [/INST]", "a ] b"]),
        (r'["Say \"hi\", twice"]', ['Say "hi", twice']),
        ("['Hi, you','Bye']", ["Hi, you", "Bye"]),
        ("[part-[0-9].txt,b]", ["part-[0-9].txt", "b"]),
    ],
)
def test_a_prompt_in_brackets_is_no_list(typed, prompts, settings):
    assert load_config(Config, [*flags(settings), "--train.sample_prompts", typed]).train.sample_prompts == prompts


def fail_and_run_again(argv):
    with pytest.raises(UserError, match="there is no folder"):
        train_text.main([*argv, "--model.model_path", "/no/such/model"])
    with pytest.raises(ZeroDivisionError), start_world() as world:
        config = load_config(Config, argv)
        job = set_up(config, build_mesh(config.train.accelerator, world), TextEncoder)
        print(job.config.task, 1 / 0)
    train_text.main(argv)
    assert not dist.is_initialized()


def test_as_a_library_it_raises_a_users_error_and_runs_again(settings, tmp_path):
    outcome = spawn(2, fail_and_run_again, flags(settings | {"train.max_steps": 1, OUT: tmp_path}))
    assert outcome.status == 0 and len(metrics(tmp_path)) == 1, outcome.output
