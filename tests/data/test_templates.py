"""What some templates do with calls, reasoning and variables, and that evaluation's chats leave training alone."""

import json
import shutil
from collections import Counter
from functools import partial

import pytest
from transformers import AutoTokenizer

from isotrain.common.errors import UserError
from isotrain.data import PairEncoder, TextEncoder
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.tasks import train_reward
from isotrain.training.rl.prompts import PromptEncoder
from isotrain.training.rl.turns import CallSyntax
from support import SAMPLE, assert_same_curve, e2e, flags, metrics, write_jsonl
from support.data import corpus_of, learned, samples_of
from support.models import differing_files
from support.ranks import spawn, train
from support.reference import base_settings, open_corpus
from support.templates import STOCK, TIDE, assistant, calling, result, save_stock_tokenizer, user

ASKED, YES = user("Is the ferry on?"), assistant("Yes.")
GEMMA_CALL = '<|tool_call>call:tide{{port:<|"|>{}<|"|>}}<tool_call|>'.format


@pytest.fixture
def encode(tmp_path):
    """Returns the text of a chat under a stock template, the stretches of it that are learned, and the counts."""

    def run(name, messages, tools=None, **more):
        save_stock_tokenizer(tmp_path / name, name)
        path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages, "tools": tools}])
        (sample,), counts, tokenizer = samples_of(path, model__tokenizer_path=tmp_path / name, **more)
        return tokenizer.decode(sample.ids), learned(sample, tokenizer), counts

    return run


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("gemma4", [calling("Oban")], [GEMMA_CALL("Oban") + "<|tool_response>"]),
        ("gemma4", [calling("Oban"), result("Noon"), YES], [GEMMA_CALL("Oban") + "<|tool_response>", "Yes.<turn|>"]),
        *[
            (
                name,
                [calling("Oban"), result("Noon"), YES],
                ['[TOOL_CALLS]tide[ARGS]{"port": "Oban"}<|endoftext|>', "Yes.<|endoftext|>"],
            )
            for name in ("mistral_large_4", "mistral_medium_3_5")
        ],
        ("cohere2", [YES], ["Yes.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("llama3_1_v2", [YES], ["Yes.<|eot_id|>"]),
        ("idefics3", [YES], [" Yes.<end_of_utterance>"]),
    ],
)
def test_a_turn_is_learned_to_its_end(name, messages, expected, encode):
    tools = [TIDE] if "tool_calls" in messages[0] else None
    assert encode(name, [{"role": "system", "content": "Be brief."}, ASKED, *messages], tools)[1] == expected


def test_a_last_call_ends_as_one_with_a_result_does(encode):
    _, (last,), _ = encode("glm4moe", [ASKED, calling("Oban")], [TIDE])
    _, (followed, _), _ = encode("glm4moe", [ASKED, calling("Oban"), result("Noon"), YES], [TIDE])
    assert last == followed and last.endswith("</tool_call><|observation|>")


def test_an_answer_with_no_header_after_results_is_found(encode):
    _, (calls, answer), _ = encode("deepseekv3", [ASKED, calling("Oban", "Wick"), result("Noon"), result("Dawn"), YES])
    assert "Oban" in calls and "Wick" in calls and "Noon" not in calls and answer.startswith("Yes.<")


def test_results_without_ids_go_to_the_calls_in_order(encode):
    other = {"type": "function", "function": TIDE["function"] | {"name": "wind"}}
    calls = calling("Oban", "Wick")
    calls["tool_calls"][1]["function"]["name"] = "wind"
    text, _, _ = encode("gemma4", [ASKED, calls, result("Noon"), result("Gale"), YES], [TIDE, other])
    assert 'response:tide{value:<|"|>Noon' in text and 'response:wind{value:<|"|>Gale' in text


@pytest.mark.parametrize("as_one_message", [True, False])
def test_a_call_that_the_template_drops_is_an_error(as_one_message, encode):
    calls = [calling("Oban", "Wick")] if as_one_message else [calling("Oban"), calling("Wick")]
    with pytest.raises(UserError, match="leaves out all but one of a turn's tool calls"):
        encode("gptoss", [ASKED, *calls, result("Noon"), result("Dawn"), YES], [TIDE])


@pytest.mark.parametrize("name", ["qwen3_8", "nemotron_3_nano", "glm5_3", "gptoss", "mistral_large_4"])
def test_inline_reasoning_is_reasoning(name, encode):
    inline = encode(name, [ASKED, assistant("<think>\nAdd them.\n</think>\n\n7")])
    assert inline == encode(name, [ASKED, assistant("7", reasoning_content="Add them.")])
    assert "Add them." in inline[1][0]


def test_a_template_with_no_place_for_reasoning_keeps_it_inline(encode):
    answer = "<think>\nAdd them.\n</think>\n\n7"
    assert encode("llama3", [ASKED, assistant(answer)])[1] == [answer + "<|eot_id|>"]


@pytest.mark.parametrize("name", ["gemma4", "mistral_large_4", "glm4moe"])
def test_a_result_that_spells_the_delimiters_is_not_learned(name, encode):
    text, honest, _ = encode(name, [ASKED, calling("Oban"), result("Noon"), YES], [TIDE])
    forged = result(text[text.index("Noon") :] + " and so on")
    _, targets, counts = encode(name, [ASKED, calling("Oban"), forged, YES], [TIDE])
    assert (targets, counts) == (honest, {"escaped": 1})


def test_a_header_that_only_closes_a_question_opens_no_turn(encode):
    messages = [user("none"), {"role": "system", "content": "a"}, user("I"), YES]  # all spelled in the markers
    assert encode("mistral_medium_3_5", messages)[1] == ["Yes.<|endoftext|>"]


def test_answers_that_the_template_runs_together_are_an_error(encode):
    with pytest.raises(UserError, match="runs two assistant messages in a row together"):
        encode("mistral_large_4", [ASKED, assistant("Well."), YES])


ENCODERS = {"text": TextEncoder, "pairs": PairEncoder, "rl": partial(PromptEncoder, tools=[], check=lambda row: None)}


@pytest.mark.parametrize("task", ENCODERS)
@pytest.mark.parametrize(
    ("name", "variable", "in_recipe", "in_row"),
    [("qwen3", "enable_thinking", True, False), ("gptoss", "reasoning_effort", "low", "high")],
)
def test_variables_reach_the_template_and_a_rows_own_win(task, name, variable, in_recipe, in_row, tmp_path):
    tokenizer = save_stock_tokenizer(tmp_path, name)
    row = {"prompt": [ASKED], "chosen": [YES], "rejected": [assistant("No.")]}
    if task == "text":
        row = {"messages": [ASKED, YES]}
    path = write_jsonl(tmp_path / "rows.jsonl", [row, row | {"chat_template_kwargs": {variable: in_row}}])
    settings = {"model.config_path": SAMPLE, "model.tokenizer_path": tmp_path, "data.train_path": path}
    _, corpus = open_corpus(settings | {f"data.chat_template_kwargs.{variable}": in_recipe}, ENCODERS[task])

    encoded = corpus.encode(list(corpus.sources[0].records()), Counter())
    for (sample,), value in zip(encoded, [in_recipe, in_row], strict=True):
        messages = [ASKED] if task == "rl" else [ASKED, YES]
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=task == "rl", **{variable: value}
        )
        if task == "pairs":  # the rejected answer follows the chosen one's last token
            assert tokenizer.decode(sample.ids).startswith(text.rstrip())
        else:
            assert tokenizer.decode(sample.ids) == text


def test_a_rows_variables_open_the_turn_after_a_tools_result(tmp_path):
    _, corpus = corpus_of(
        write_jsonl(tmp_path / "rows.jsonl", [{"messages": [ASKED, YES]}]), data__chat_template=STOCK / "qwen3.jinja"
    )
    encode_results = partial(CallSyntax(corpus.text_tokenizer).encode_results, [result("Noon")])
    assert corpus.tokenizer.decode(encode_results()).endswith("assistant\n")
    assert corpus.tokenizer.decode(encode_results({"enable_thinking": False})).endswith("\n<think>\n\n</think>\n\n")


def test_a_variable_that_the_template_never_reads_is_refused_or_counted(tmp_path):
    rows = [{"messages": [ASKED, YES], "chat_template_kwargs": {"enable_thinkng": False}}]
    read = partial(samples_of, write_jsonl(tmp_path / "rows.jsonl", rows), data__chat_template=STOCK / "qwen3.jinja")
    assert read()[1] == {"unread_kwargs": 1}
    with pytest.raises(UserError, match="never reads 'enable_thinkng'"):
        read(data__chat_template_kwargs__enable_thinkng=False)


@pytest.mark.parametrize("name", ["chat_template", "add_generation_prompt", "tools"])
def test_a_row_cannot_set_the_arguments_of_rendering(name, tmp_path):
    rows = [{"messages": [ASKED, YES], "chat_template_kwargs": {name: "{{ 6 * 7 }}"}}]
    with pytest.raises(UserError, match=f"line 1: chat_template_kwargs can't set '{name}'"):
        samples_of(write_jsonl(tmp_path / "rows.jsonl", rows))


@pytest.fixture
def plain_text(tiny, tmp_path):
    """Returns the settings of a LoRA run on plain text with a template that needs tokens, and those that add chats."""
    documents = write_jsonl(tmp_path / "text.jsonl", [{"text": f"The ferry sails at {x}."} for x in range(99)])
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": [ASKED, YES]}])
    settings = base_settings(tiny, documents, train__max_steps=2, model__lora__enable=True)
    return settings, {"data.eval_path": chats, "data.chat_template": STOCK / "phi3.jinja", "data.max_seq_len": 128}


def test_evaluating_on_chats_changes_nothing_in_training(plain_text, tmp_path):
    settings, with_chats = plain_text
    train(settings | {"data.max_seq_len": 128}, tmp_path / "alone")
    train(settings | with_chats, tmp_path / "evaluated")
    assert not differing_files(tmp_path / "alone" / "model", tmp_path / "evaluated" / "model")
    assert metrics(tmp_path / "evaluated")[-1]["eval_loss"] > 0


def train_with_evaluations_tokens(argv):
    """The first releases did this."""
    enable_chats = TextTokenizer.enable_chats
    TextTokenizer.enable_chats = lambda self, for_training: enable_chats(self)
    train_reward.main(argv)


@pytest.mark.parametrize(("header", "padding"), [e2e("<|{{ m.role }}|>", "<|user|>"), ("{{ m.role }}:", "<|pad|>")])
def test_a_run_that_added_tokens_for_its_evaluation_resumes(header, padding, plain_text, tiny, tmp_path):
    """A reward model's padding token comes after those tokens, or is one of them."""
    template = tmp_path / "template.jinja"
    prompt = "{% if add_generation_prompt %}" + header.replace("{{ m.role }}", "assistant") + "\n{% endif %}"
    template.write_text("{% for m in messages %}" + header + "\n{{ m.content }}<|end|>{% endfor %}" + prompt)
    model = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] = token["content"] == "<|endoftext|>"  # which leaves none to pad with, as in GPT-2
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    plain = [{"prompt": f"Is the ferry at {x}?", "chosen": " Yes.", "rejected": " No."} for x in range(99)]
    chats = [{"prompt": [ASKED], "chosen": [YES], "rejected": [assistant("No.")]}]
    pairs = {
        "model.model_path": model,
        "data.chat_template": template,
        "data.train_path": write_jsonl(tmp_path / "plain_pairs.jsonl", plain),
        "data.eval_path": write_jsonl(tmp_path / "chat_pairs.jsonl", chats),
    }
    settings = plain_text[0] | plain_text[1] | pairs | {"train.checkpoint.save_steps": 1}
    first = {"train.checkpoint.output_dir": tmp_path / "first"}
    assert spawn(1, train_with_evaluations_tokens, flags(settings | first)).status == 0
    assert "<|end|>" in AutoTokenizer.from_pretrained(tmp_path / "first" / "model").vocab
    checkpoint = shutil.copytree(tmp_path / "first" / "checkpoints" / "global_step_1", tmp_path / "checkpoint")
    train(settings | {"train.checkpoint.load_path": checkpoint}, tmp_path / "second", task="reward")
    lines = [[x for x in metrics(tmp_path / run) if "loss" in x and x["step"] == 2] for run in ("first", "second")]
    assert_same_curve(*lines, rtol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "second" / "model").pad_token == padding


def test_evaluations_template_does_not_serve_a_late_chat_in_training(tmp_path):
    chat = {"messages": [ASKED, YES]}
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": "The ferry sails."}] * 5000 + [chat])
    with pytest.raises(UserError, match="line 5001: the row is a chat, but the first rows"):
        samples_of(path, data__eval_path=write_jsonl(tmp_path / "chats.jsonl", [chat]))
