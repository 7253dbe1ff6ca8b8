"""`isotrain generate`, against transformers and peft called by hand."""

import io
import json
import shutil

import peft
import pytest
import torch
from transformers import AutoTokenizer

from isotrain.common.errors import printable
from isotrain.tasks.cli import main
from support import SAMPLE
from support.models import OWN_TEMPLATE, load_plain, save_tiny_model
from support.ranks import train
from support.reference import base_settings

TOOL = {"name": "tide", "description": "The tide.", "parameters": {"type": "object", "properties": {}}}
CHATML_STOPS = ["<|endoftext|>", "<|im_end|>"]


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """Its adapter has a template and a token that the base lacks."""
    folder = tmp_path_factory.mktemp("run")
    changes = {"model.lora.enable": True, "model.add_special_tokens": "<new>", "train.optimizer.lr": 2e-2}
    train(base_settings(tiny, SAMPLE / "train.jsonl", train__max_steps=3) | changes, folder)
    return folder


def answer_of(folder, messages, **options):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load_plain(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options).input_ids
    text = tokenizer.decode(model.generate(ids, max_new_tokens=5, do_sample=False, pad_token_id=0)[0, ids.shape[1] :])
    return text.removesuffix(CHATML_STOPS[0]).removesuffix(CHATML_STOPS[1])


def generate(capsys, *words):
    status = main(["generate", *map(str, words), "--max-new-tokens", "5", "--special-tokens"])
    out, err = capsys.readouterr()
    return out if status == 0 else f"status {status}: {err}"


def test_a_system_message_tools_results_and_several_turns(run, tmp_path, capsys, monkeypatch):
    from transformers import GenerationMixin

    prompts = []
    real = GenerationMixin.generate
    monkeypatch.setattr(
        GenerationMixin, "generate", lambda self, **x: prompts.append(x["input_ids"]) or real(self, **x)
    )
    (tmp_path / "tools.json").write_text("\ufeff" + json.dumps([TOOL], indent=1))
    turns = ["--prompt", "Tide?", "--tool-result", "high", "--tool-result", "low", "--prompt", "Gold?"]
    printed = generate(capsys, run, "--system", "Be brief.", "--tools", tmp_path / "tools.json", *turns)
    monkeypatch.undo()

    messages, answers = [{"role": "system", "content": "Be brief."}], []
    tools = [{"type": "function", "function": TOOL}]
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    all_turns = [[("user", "Tide?")], [("tool", "high"), ("tool", "low")], [("user", "Gold?")]]
    for turn, prompt in zip(all_turns, prompts, strict=True):
        messages += [{"role": role, "content": text} for role, text in turn]
        assert (
            prompt[0].tolist() == tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True).input_ids
        )
        answers.append(answer_of(run / "model", messages, tools=tools))
        messages.append({"role": "assistant", "content": answers[-1]})
    assert printed == printable("".join(answer + "\n" for answer in answers))


def test_turns_come_from_standard_input(run, capsys, monkeypatch):
    expected = generate(capsys, run, "--prompt", "One?", "--prompt", "Two?")
    monkeypatch.setattr("sys.stdin", io.StringIO("One?\r\n\nTwo?"))
    assert generate(capsys, run) == expected
    assert "nothing to answer" in generate(capsys, run)


def test_an_adapter_answers_as_the_merged_model_does(tiny, run, capsys):
    expected = printable(answer_of(run / "model", [{"role": "user", "content": "Gold?"}])) + "\n"
    for words in ([run / "adapter"], [tiny, "--adapter", run / "adapter"], [tiny, "--adapter", run]):
        assert generate(capsys, *words, "--prompt", "Gold?") == expected
    assert generate(capsys, tiny, "--prompt", "Gold?") != expected


def test_what_would_be_passed_over_is_refused(tiny, run, tmp_path, capsys):
    plain = shutil.copytree(tiny, tmp_path / "plain")
    (plain / "chat_template.jinja").write_text(OWN_TEMPLATE)
    torch.manual_seed(0)
    deeper = load_plain(save_tiny_model(tmp_path / "deeper", num_hidden_layers=3))
    peft.get_peft_model(deeper, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    for words, cause in [
        ([plain, "--tools", json.dumps(TOOL)], "leaves tools out"),
        ([run, "--raw", "--system", "Hi"], "no --raw"),
        ([run, "--tools", "[{"], "not valid JSON"),
        ([run, "--tools", tmp_path / "none.json"], "No such file"),
        ([run, "--chat-template-kwargs", "[]"], "takes JSON such as"),
        ([run, "--tool-result", "1"], "must come first"),
        ([run, "--adapter", run / "adapter"], "merged in"),
        ([tiny, "--adapter", tmp_path / "adapter"], "doesn't fit this model"),
        ([tiny, "--adapter", plain], "not an adapter"),
        ([tiny, "--revision", "v1"], "is a local path"),
    ]:
        printed = generate(capsys, *words, "--prompt", "Hi")
        assert printed.startswith("status 2") and cause in printed, printed


def test_template_variables_reach_the_template(tiny, tmp_path, capsys):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ mood }}" + OWN_TEMPLATE.replace("<|assistant|>", "{{ mood }}"))
    printed = generate(capsys, model, "--prompt", "Hi", "--chat-template-kwargs", '{"mood": "gold"}')
    assert printed == printable(answer_of(model, [{"role": "user", "content": "Hi"}], mood="gold")) + "\n"
    assert printed != generate(capsys, model, "--prompt", "Hi")
