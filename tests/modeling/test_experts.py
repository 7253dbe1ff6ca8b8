import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from support import assert_same_curve, column, e2e
from support.models import load_plain, save_tiny_model
from support.ranks import train
from support.reference import loss_sum, plain_loop, streamed_rows


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        e2e("mixtral", 3, {"train.pad_to_length": True, "train.gradient_checkpointing.enable": True}),
        ("qwen3_moe", 2, {"train.micro_batch_size": 4, "train.accelerator.ulysses_size": 2}),
    ],
)
def test_the_balancing_loss_is_transformers_own_for_each_row_on_any_layout(family, ranks, changes, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", family, router_aux_loss_coef=1.0)
    settings = settings | {"model.model_path": source}
    lines = train(settings | changes, tmp_path / "run", ranks)

    def row_loss(model, row):
        sums, counts = zip(*(loss_sum(model, document) for document in row), strict=True)
        routers = [model(torch.tensor([x["input_ids"]]), output_router_logits=True).router_logits for x in row]
        balance = load_balancing_loss_func(tuple(map(torch.cat, zip(*routers, strict=True))), 4, 2)
        return sum(sums) + balance * sum(counts), sum(counts)

    plain = plain_loop(load_plain(source), streamed_rows(settings, 4), row_loss)
    assert_same_curve([line | {"loss": line["loss"] + line["balance_loss"]} for line in lines], plain)
    assert all(line["expert_load_min"] < 1 < line["expert_load_max"] <= 2 for line in lines)
    without = train(settings | {"model.model_config.router_aux_loss_coef": 0.0}, tmp_path / "without")
    assert column(without, "grad_norm")[0] != pytest.approx(lines[0]["grad_norm"], rel=1e-3)
    assert column(without, "expert_load_max")[0] == pytest.approx(lines[0]["expert_load_max"])
