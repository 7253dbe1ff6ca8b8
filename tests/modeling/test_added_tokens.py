"""`model.add_special_tokens`."""

import pytest
import torch
from transformers import AutoTokenizer

from isotrain.tasks import cli
from support import e2e, write_jsonl
from support.models import load_plain, save_tiny_model
from support.ranks import train
from support.reference import base_settings

TOKENS = ["<plan>", "</plan>"]


@pytest.mark.parametrize(("vocabulary", "lora", "ranks"), [(520, True, 1), e2e(512, False, 2)])
def test_the_model_learns_to_write_them_and_the_export_has_them(vocabulary, lora, ranks, tmp_path, capsys):
    source = save_tiny_model(tmp_path / "source", "llama", vocab_size=vocabulary)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Go", "completion": "<plan>a</plan>"}] * 8)
    settings = base_settings(source, data, train__max_steps=12, train__optimizer__lr=3e-2, data__packing=False)
    settings |= {"model.add_special_tokens": [*TOKENS, TOKENS[0], "<|endoftext|>"], "model.lora.enable": lora}
    assert train(settings, tmp_path / "run", ranks)[0]["target_tokens"] == 4 * 4

    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path / "run/model"), load_plain(tmp_path / "run/model")
    assert tokenizer.encode("".join(TOKENS)) == [512, 513] and model.config.vocab_size == max(vocabulary, 514)
    assert tokenizer.decode([512, 513], skip_special_tokens=True) == ""
    output = model.generate(torch.tensor([tokenizer.encode("Go")]), max_new_tokens=5, pad_token_id=0)
    assert tokenizer.decode(output[0]) == "Go<plan>a</plan><|endoftext|>"
    for flags, printed in [([], "a\n"), (["--special-tokens"], "<plan>a</plan>\n")]:
        assert cli.main(["generate", str(tmp_path / "run"), "--prompt", "Go", *flags]) == 0
        assert capsys.readouterr().out == printed
