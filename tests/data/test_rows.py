"""What a row says about itself is honoured, counted or refused, in every task and from every container."""

import itertools
import json
import logging
import re
from collections import Counter
from functools import partial

import pytest
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from isotrain.common.errors import UserError
from isotrain.data import PairEncoder, RewardEncoder, TextEncoder
from isotrain.data.batch import collate
from isotrain.data.encoder import EVENTS
from isotrain.data.files import manifest
from isotrain.data.files.container import HEAD_BYTES
from isotrain.data.order import ONE_EPOCH
from isotrain.data.stream import Stream
from isotrain.tasks.cli import main
from isotrain.training.rl.prompts import PromptEncoder
from support import SAMPLE
from support.data import corpus_of, learned, write
from support.reference import open_corpus

KINDS = ["jsonl", "csv", "parquet"]  # a JSON array gives the rows that JSON Lines does, and Arrow those of Parquet
PROMPTS = partial(PromptEncoder, tools=[], check=lambda row: None)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(port):
    return {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}}


def gemini(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


SYSTEM, ASKED = turn("system", "Be brief"), turn("user", "Is the ferry on?")
YES, NO = turn("assistant", "Yes."), turn("assistant", "No.")
AGAIN = turn("user", "Sure?")
FERRY = [ASKED, YES]
TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": TIDE}]
PORTS = ["Oban", "Wick"]
RESULTS = [turn("tool", '{"high": 6}'), turn("tool", '{"high": 9}')]
CALLS = turn("assistant", "Looking.", reasoning_content="Two ports.", tool_calls=[call(port) for port in PORTS])
AGENT = [SYSTEM, ASKED, CALLS, *RESULTS, YES]


class Data:
    """The samples of a file, what was counted on the way, and what start-up names as unused."""

    def __init__(self, path, encoder=TextEncoder, **settings):
        settings = {f"data.{name}": value for name, value in settings.items()}
        _, corpus = open_corpus({"model.config_path": SAMPLE, "data.train_path": path} | settings, encoder)
        counts = Counter()
        self.records = list(corpus.sources[0].records())
        self.samples = [sample for samples in corpus.encode(self.records, counts) for sample in samples]
        self.counts = dict(+counts)
        assert self.counts.keys() <= EVENTS.keys()  # or the loop would never report them
        self.tokenizer = corpus.tokenizer
        self.unused = corpus.unused()
        sequences = [sequence for sample in self.samples for sequence in sample.sequences()]
        self.texts = [self.tokenizer.decode(sequence.ids) for sequence in sequences]
        self.learned = [learned(sequence, self.tokenizer) for sequence in sequences]

    def rendered(self, messages, **more):
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **more)


@pytest.fixture
def read(tmp_path):
    def run(*rows, kind="jsonl", encoder=TextEncoder, **settings):
        return Data(write(tmp_path, kind, list(rows)), encoder, **settings)

    return run


def gemini_agent(system, declarations, function_call, function_response):
    calls = [{function_call: {"name": "tide", "args": {"port": port}}} for port in PORTS]
    results = [{function_response: {"name": "tide", "response": {"high": hour}}} for hour in (6, 9)]
    return {
        system: gemini("system", "Be brief"),
        "contents": [
            gemini("user", "Is the ferry ", "on?"),
            gemini("model", {"text": "Two ports.", "thought": True}, "Looking.", *calls),
            gemini("user", *results),
            gemini("model", "Yes."),
        ],
        "tools": [{declarations: [TIDE]}],
    }


RESPONSES = [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Two ports."}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
    *({"type": "function_call", "call_id": x, "name": "tide", "arguments": json.dumps({"port": x})} for x in PORTS),
    *(
        {"type": "function_call_output", "call_id": port, "output": result["content"]}
        for port, result in zip(PORTS, RESULTS, strict=True)
    ),
    {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
]
SAID = turn("assistant", "Looking.", reasoning_content="Two ports.")
AGENTS = {
    "gemini": gemini_agent("systemInstruction", "functionDeclarations", "functionCall", "functionResponse"),
    "gemini_snake": gemini_agent("system_instruction", "function_declarations", "function_call", "function_response"),
    "responses": {
        "instructions": "Be brief",
        "input": "Is the ferry on?",
        "output": RESPONSES,
        "tools": [{"type": "function", **TIDE}],
    },
    "swift": {
        "messages": [
            *AGENT[:2],
            SAID,
            *(turn("tool_call", json.dumps(call(port)["function"])) for port in PORTS),
            *(turn("tool_response", result["content"]) for result in RESULTS),
            YES,
        ],
        "tools": json.dumps(TOOLS),
    },
    "one_call_each": {
        "messages": [
            *AGENT[:2],
            SAID | {"tool_calls": [call("Oban")]},
            turn("assistant", None, tool_calls=[call("Wick")]),
            *AGENT[3:],
        ],
        "tools": TOOLS,
    },
    "text_after_calls": {
        "messages": [
            *AGENT[:2],
            turn("assistant", None, tool_calls=[{"name": "tide", "args": {"port": port}} for port in PORTS]),
            SAID,
            *AGENT[3:],
        ],
        "tools": TOOLS,
    },
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spelling", AGENTS)
def test_parallel_calls_are_one_turn_in_every_spelling(spelling, kind, read):
    data = read(AGENTS[spelling], kind=kind)
    assert data.texts == [data.rendered(AGENT, tools=TOOLS)]
    ((calls, answer),) = data.learned
    assert "Two ports." in calls and "Oban" in calls and "Wick" in calls and answer == "Yes.<|im_end|>"
    assert not data.counts and not data.unused


def test_results_keep_the_ids_of_their_calls(read, tmp_path):
    (tmp_path / "ids.jinja").write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.reasoning_content }}{{ m.content }}"
        "{% for c in m.tool_calls %}[call {{ c.id }}]{{ c.function | tojson }}{% endfor %}"
        "{% if m.role == 'tool' %}[result {{ m.tool_call_id }}]{% endif %}<|end|>{% endfor %}"
    )
    (text,) = read({"input": "Is the ferry on?", "output": RESPONSES}, chat_template=tmp_path / "ids.jinja").texts
    assert re.findall(r"\[call (\w+)\]", text) == re.findall(r"\[result (\w+)\]", text) == PORTS


def test_calls_with_a_result_between_them_stay_apart(read):
    first, second = (turn("assistant", "", tool_calls=[call(port)]) for port in PORTS)
    messages = [ASKED, first, RESULTS[0], second, RESULTS[1], YES, NO]
    data = read({"messages": messages})
    assert data.texts == [data.rendered(messages)] and len(data.learned[0]) == 4


FURTHER_COLUMNS = {
    **dict.fromkeys(["system", "system_prompt", "system_instruction", "prompt", "input", "context"], "Be brief"),
    **dict.fromkeys(["tools", "functions"], TOOLS),
    "completion": "No.",
    "history": [["Hello?", "Hello."]],
    "chat_template_kwargs": {"effort": "low"},
    "id": 7,
}


@pytest.mark.parametrize("row", [{"messages": FERRY}, {"messages": [ASKED]}, {"prompt": "On?", "completion": "Yes."}])
def test_a_further_column_means_the_same_whether_or_not_the_recipe_names_the_format(row, read):
    """The usual formats have a short way of their own, which must pass over nothing."""
    rows = [row] + [{name: value} | row for name, value in FURTHER_COLUMNS.items()]
    found, named = (read(*rows, skip_bad_rows=True, **more) for more in ({}, {"text_keys": list(row)}))
    assert found.texts and (found.texts, found.learned, found.counts) == (named.texts, named.learned, named.counts)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "row",
    [
        {"conversation": [{"human": "Is the ferry on?", "assistant": "Yes."}]},
        {"history": [{"user": "Is the ferry on?", "bot": "Yes."}]},
        {"contents": [gemini("user", "Is the ferry on?"), gemini("model", "Yes.")]},
        {"contents": [{"parts": [{"text": "Is the ferry on?"}]}, gemini("model", "Yes.")]},
    ],
)
def test_other_spellings_of_a_chat_serve_sft_and_rl(row, kind, read):
    data = read(row, kind=kind)
    assert (data.texts, data.learned) == ([data.rendered(FERRY)], [["Yes.<|im_end|>"]])
    assert read(row, kind=kind, encoder=PROMPTS).texts == [data.rendered([ASKED], add_generation_prompt=True)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, turn("assistant", None, refusal="Yes.")]},
        {"messages": [ASKED, turn("assistant", [{"type": "refusal", "refusal": "Yes."}])]},
        {"messages": [ASKED, YES | {"weight": 1.0, "loss": "True"}], "label": True, "weight": 1, "images": []},
        {"messages": FERRY, "prompt": "Is the ferry on?"},
        {"messages": FERRY, "label": 0, "weight": "2 kg", "image": "python:3.11"},
    ],
)
def test_rows_that_come_to_the_same_chat(row, read):
    data = read(row)
    assert (data.texts, data.learned, data.counts) == ([data.rendered(FERRY)], [["Yes.<|im_end|>"]], {})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", f"{json.dumps(FERRY)}\n" * 2),
        ("a.jsonl", f"{json.dumps(FERRY)}\n{json.dumps({'messages': FERRY})}"),
        ("a.jsonl", f"{json.dumps({'messages': FERRY})}\n{json.dumps(FERRY)}"),
        ("a.json", json.dumps([FERRY, FERRY], indent=1)),
        ("a.json", f"{json.dumps(FERRY, indent=1)}\n" * 2),
    ],
    ids=range(5),
)
def test_a_bare_list_of_messages_is_one_chat(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    data = Data(tmp_path / name)
    assert data.texts == [data.rendered(FERRY)] * 2


def test_a_bare_list_is_one_chat_whatever_its_first_message(read):
    long = [turn("system", "Be brief. " * (HEAD_BYTES // 9)), *FERRY]
    assert read(long, FERRY, max_seq_len=2 * HEAD_BYTES).learned == [["Yes.<|im_end|>"]] * 2
    with pytest.raises(UserError, match="unknown role 'uesr'"):
        read([turn("uesr", "On?"), YES])


def test_bare_lists_are_cut_into_chunks_and_can_still_be_read_as_documents(read, monkeypatch):
    monkeypatch.setattr(manifest, "LINE_CHUNK_BYTES", 100)
    assert len(read(*[FERRY] * 5).records[0].container.cut()) == 5
    assert read(FERRY, data_type="plaintext").texts == ["Is the ferry on?<|endoftext|>", "Yes.<|endoftext|>"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_input_joins_its_prompt_once_in_every_task(kind, read):
    asked = [turn("user", "Translate\n\nle chat")]
    split, whole = {"prompt": "Translate", "input": "le chat"}, {"prompt": asked[0]["content"], "input": "le chat"}
    data = read(split | {"response": "the cat"}, whole | {"response": "the cat"}, kind=kind)
    assert data.texts == [data.rendered([*asked, turn("assistant", "the cat")])] * 2
    assert read(split, kind=kind, encoder=PROMPTS).texts == ["Translate\n\nle chat"]
    pair = read(split | {"chosen": " cat", "rejected": " dog"}, kind=kind, encoder=PairEncoder)
    assert pair.texts[0] == "Translate\n\nle chat cat<|endoftext|>"


def test_a_column_that_is_the_answer_is_neither_an_input_nor_a_mark(read):
    for name, value in (("input", "Yes."), ("label", "false"), ("weight", "0.5"), ("image", "a.png")):
        data = read({"question": "Is the ferry on?", name: value}, text_keys=["question", name])
        assert data.texts == [data.rendered([ASKED, turn("assistant", value)])]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("good", "bad", "event"),
    [
        ({"messages": FERRY, "label": True}, {"label": False}, "bad_answer"),
        ({"instruction": "On?", "output": "Yes.", "kto_tag": True}, {"kto_tag": False}, "bad_answer"),
        ({"prompt": "On?", "completion": "Yes.", "kto_tag": 1}, {"kto_tag": 0}, "bad_answer"),
        ({"messages": FERRY, "weight": 1.0}, {"weight": 0.0}, "no_weight"),
        ({"prompt": "On?", "completion": "Yes.", "sample_weight": 1}, {"sample_weight": 0}, "no_weight"),
        ({"question": "On?", "answer": "Yes."}, {"question": ""}, "blank"),
        ({"instruction": "Name a colour.", "output": "Yes."}, {"output": ""}, "blank"),
        ({"prompt": "On?", "completion": "Yes."}, {"completion": ""}, "blank"),
        ({"messages": FERRY}, {"messages": [ASKED, turn("assistant", "", language="English")]}, "blank"),
        ({"messages": FERRY}, {"messages": [{"role": "user"}, YES]}, "blank"),
        ({"history": [{"user": "On?", "bot": "Yes."}]}, {"history": [{"user": "On?", "bot": None}]}, "blank"),
        ({"messages": FERRY}, {"messages": [ASKED, turn("assistant", None)]}, "blank"),
    ],
)
def test_rows_that_are_dropped_and_counted(good, bad, event, kind, read):
    data = read(good | bad, good, kind=kind)
    assert len(data.texts) == 1 and "Yes." in data.texts[0]
    assert (data.counts, data.unused) == ({event: 1}, [])


def test_a_file_that_begins_with_bad_answers_still_gets_its_template(read):
    data = read(*[{"messages": [ASKED, NO], "label": False}] * 70, {"messages": FERRY, "label": True})
    assert (data.learned, data.counts) == ([["Yes.<|im_end|>"]], {"bad_answer": 70})


@pytest.mark.parametrize("kind", KINDS)
def test_a_document_keeps_its_class_and_its_illustration_to_itself(kind, read):
    data = read({"text": "A boat.", "label": False, "image": "boat.png"}, kind=kind)
    assert (data.texts, data.unused) == (["A boat.<|endoftext|>"], ["columns not used: label, image"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("row", "event"),
    [
        ({"messages": [SYSTEM, *FERRY], "prompt": "Something else"}, "other_prompt"),
        ({"prompt": "Something else", "completion": [SYSTEM, *FERRY]}, "other_prompt"),
        ({"messages": [SYSTEM, *FERRY], "system": "Be wordy"}, "other_system"),
        ({"messages": [SYSTEM, ASKED | {"train": True}, YES]}, "marked_prompt"),
    ],
)
def test_what_a_chat_has_no_place_for_is_counted(row, event, kind, read):
    data = read(row, kind=kind)
    assert (data.texts, data.learned) == ([data.rendered([SYSTEM, *FERRY])], [["Yes.<|im_end|>"]])
    assert data.counts == {event: 1}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("encoder", "row"),
    [
        (TextEncoder, {"messages": FERRY, "images": ["boat.png"]}),
        (TextEncoder, {"instruction": "On?", "output": "Yes.", "audios": ["horn.wav"]}),
        (PairEncoder, {"prompt": [ASKED], "chosen": [YES], "rejected": [NO], "videos": ["boat.mp4"]}),
        (PROMPTS, {"prompt": [ASKED], "image": "boat.png"}),
    ],
)
def test_media_is_refused_in_every_task(encoder, row, kind, read):
    with pytest.raises(UserError, match=f"has {list(row)[-1]}, and isotrain trains on text only"):
        read(row, kind=kind, encoder=encoder)


def answered(**answer):
    return {"messages": [ASKED, YES | answer]}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (answered(weight=0.1), "weight other than 0 or 1"),
        (answered(loss_scale=2.0), "weight other than 0 or 1"),
        (answered(weight="heavy"), "weight must be 0 or 1"),
        (answered(train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]), "learned in part"),
        (answered(content=[{"text": "Oh. ", "train": False}, {"text": "Yes."}]), "learned in part"),
        ({"messages": [ASKED, CALLS | {"loss": False}, turn("tool_call", call("Oban"))]}, "learned in part"),
        ({"messages": [ASKED, NO | {"loss": False}, turn("tool_call", call("Oban"))]}, "learned in part"),
        (answered(content=[{"type": "text", "text": "No.", "train": False}]), "with data.transform"),
        ({"messages": [YES], "prompt": "Is the ferry on?"}, "the chat begins in prompt and goes on in messages"),
        ({"messages": [turn("assistant", "On? Yes.")], "prompt": "On?"}, "with data.transform"),
        ({"messages": FERRY, "prompt": [SYSTEM, ASKED]}, "with data.transform"),
        ({"messages": FERRY, "prompt": [5, 6, 7]}, "with data.transform"),
        ({"messages": [ASKED, {"speaker": "Morag", "content": "Yes."}]}, "a message has no role"),
        (answered() | {"image": "https://example.com/7"}, "the row has image"),
        (answered(audio={"id": "audio_1"}), "a message has audio"),
        (answered(tool_calls=[{"name": "tide", "params": {"port": "Oban"}}]), "no arguments, but has 'params'"),
        (answered() | {"weight": 0.5}, "the row's weight is 0.5"),
        (answered() | {"weight": "0,5"}, "the row's weight is '0,5'"),
        ({"contents": [gemini("user", {"fileData": {"fileUri": "boat.png"}}), gemini("model", "Yes.")]}, "'fileData'"),
        ({"contents": [gemini("user", {"inline_data": {"data": "AA=="}}), gemini("model", "Yes.")]}, "'inline_data'"),
        (answered() | {"tools": [{"functionDeclarations": [TIDE], "googleSearch": {}}]}, "an object with a name"),
        ({"input": [ASKED], "output": [{"type": "web_search_call"}]}, "has no role: {'type': 'web_search_call'}"),
        ({"contents": [gemini("user", "On?")], "completions": [{"score": 1}]}, "this is preference data"),
        ({"chosen_messages": FERRY, "rejected_messages": [ASKED, NO]}, "this is preference data"),
        (
            {"prompt": "1+1", "completions": ["3"], "labels": [False]},
            "(prompt, completions, labels) make no known format",
        ),
        ({"segments": [{"label": False, "text": "On?"}]}, "(segments) make no known format"),
        ({"query": "Sure?", "response": None, "history": [["On?", "Yes."]]}, "the row's response is null"),
        ({"question": "On?", "answer": None}, "the row's answer is null"),
        ({"title": "On?", "answer": None}, "make no known format"),
        (ASKED, "the row is one message of a chat"),
        ({"input_ids": [5, 6, 7], "loss_weights": [0, 0.5, 1]}, "loss_weights must hold only 0 and 1"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 9]}, "position_ids skips"),
        ({"input_ids": [5, 6, 7], "seq_lengths": [2, 2]}, "seq_lengths must add up"),
    ],
)
def test_what_cannot_be_honoured_is_refused(row, words, read):
    with pytest.raises(UserError, match="line 1") as error:
        read(row)
    assert words in str(error.value)


@pytest.mark.parametrize(
    "mark",
    [
        {"loss_scale": 0},
        {"loss_weight": 0.0},
        {"loss": "False"},
        {"masked": True},
        {"content": "", "weight": 0},
        {"role": None, "content": None, "type": "function_call", "name": "tide", "arguments": "{}", "weight": 0},
    ],
)
def test_every_mark_that_switches_a_turn_off(mark, read):
    assert read({"messages": [ASKED, NO | mark, AGAIN, YES]}).learned == [["Yes.<|im_end|>"]]


def test_learning_all_tokens_still_leaves_out_what_has_no_weight(read):
    data = read({"messages": [ASKED, NO | {"weight": 0}, AGAIN, YES]}, train_on="all")
    before, after = data.texts[0].removeprefix("<|im_start|>").split("No.<|im_end|>")
    assert data.learned == [[before, after]]
    assert read({"messages": [ASKED | {"weight": 0}, YES]}, train_on="all").counts == {"marked_prompt": 1}


def test_an_encoder_of_ones_own_may_give_marks_another_meaning(read):
    class Weighing(TextEncoder):
        def parse(self, row):
            self.last = (row["weight"], row["label"], row["images"])
            return super().parse(row)

    data = read({"messages": FERRY, "weight": 0.5, "label": False, "images": ["boat.png"]}, encoder=Weighing)
    assert (data.learned, data.counts, data.unused) == ([["Yes.<|im_end|>"]], {}, [])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "packing",
    [
        {"seq_lengths": [3, 2, 4]},
        {"position_ids": [0, 1, 2, 0, 1, 0, 1, 2, 3]},
        {"attention_mask": [1, 1, 1, 2, 2, 3, 3, 3, 3]},
    ],
)
def test_documents_that_were_packed_beforehand_stay_apart_as_in_trl(packing, kind, read):
    ids = list(range(10, 19))
    row = {"input_ids": ids, "labels": [-100, -100, *ids[2:]]}
    theirs = DataCollatorForLanguageModeling(0, padding_free=True)([row | {"seq_lengths": [3, 2, 4]}])
    batch = collate([read(row | packing, kind=kind).samples])
    assert batch.positions.tolist() == theirs["position_ids"][0].tolist()
    assert batch.targets.tolist() == [label for label in theirs["labels"][0].tolist() if label != -100]
    assert [segment[:2] for segment in batch.segments] == [(0, 3), (3, 5), (5, 9)]


def test_weights_of_tokens_mask_them(read):
    row = {"input_ids": [0, 5, 6, 7], "loss_scale": [0, 0.0, 0, 1.0], "attention_mask": [0, 1, 1, 1]}
    (sample,) = read(row | {"position_ids": [1, 0, 1, 2]}).samples
    assert (sample.ids.tolist(), sample.labels.tolist()) == ([5, 6, 7], [-100, -100, 7])


SCORED = [{"score": 0, "completion": gemini("model", "No.")}, {"score": 1, "completion": gemini("model", "Yes.")}]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "row",
    [
        {"messages": FERRY, "rejected_response": "No."},
        {"messages": FERRY, "rejected_messages": [ASKED, NO]},
        {"chosen_messages": FERRY, "rejected_messages": [ASKED, NO]},
        {"query": "Is the ferry on?", "response": "Yes.", "rejected_response": "No."},
        {"query": "Is the ferry on?", "chosen": "Yes.", "rejected": "No."},
        {"instruction": "Is the ferry on?", "chosen_response": "Yes.", "rejected_response": "No."},
        {"contents": [gemini("user", "Is the ferry on?")], "completions": SCORED},
        {"messages": [ASKED], "chosen": YES, "rejected": NO},
    ],
)
def test_other_spellings_of_a_pair(row, kind, read):
    data = read(row, kind=kind, encoder=PairEncoder)
    assert [f"{text}\n" for text in data.texts] == [data.rendered(FERRY), data.rendered([ASKED, NO])]
    assert (data.learned, data.counts, data.unused) == ([["Yes.<|im_end|>"], ["No.<|im_end|>"]], {}, [])


@pytest.mark.parametrize("kind", KINDS)
def test_the_tools_inside_openais_input_reach_pairs_and_prompts(kind, read):
    row = {"input": {"messages": [ASKED], "tools": TOOLS}, "preferred_output": [YES], "non_preferred_output": [NO]}
    data = read(row, kind=kind, encoder=PROMPTS)
    prompt = data.rendered([ASKED], tools=TOOLS, add_generation_prompt=True)
    assert data.texts == [prompt]
    assert read(row, kind=kind, encoder=PairEncoder).texts[0] == f"{prompt}Yes.<|im_end|>"


@pytest.mark.parametrize("encoder", [PairEncoder, RewardEncoder])
def test_marks_and_gaps_in_pairs(encoder, read):
    pair = {"question": "On?", "chosen": "Yes.", "rejected": "No."}
    data = read(
        {"prompt": [ASKED], "chosen": [NO | {"weight": 0}, AGAIN, YES], "rejected": [NO]},
        {"prompt": "Something else", "chosen": FERRY, "rejected": [ASKED, NO]},
        pair | {"rejected": ""},
        pair | {"weight": 0},
        pair | {"question": ""},
        pair | {"chosen": ""},
        {"prompt": [ASKED], "chosen": [turn("assistant", None)], "rejected": [NO]},
        encoder=encoder,
    )
    assert data.learned[0] == ["Yes.<|im_end|>"] and len(data.samples) == 3
    assert data.counts == {"other_prompt": 1, "blank_rejected": 1, "no_weight": 1, "blank": 3}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": [ASKED], "chosen": [YES | {"weight": 0.1}], "rejected": [NO]}, "weight other than 0 or 1"),
        ({"prompt": [ASKED], "chosen": FERRY, "rejected": [NO]}, "only one side"),
        ({"messages": [ASKED], "rejected_response": "No."}, "no chosen answer"),
        ({"contents": [gemini("user", "On?")], "completions": SCORED[:1] * 2}, "unequal scores"),
    ],
)
def test_pairs_that_are_refused(row, words, read):
    with pytest.raises(UserError, match=words):
        read(row, encoder=PairEncoder)


def test_plain_text_that_holds_its_prompt_is_left_as_it_is(read):
    sides = {"chosen": "Human: On? Bot: Yes.", "rejected": "Human: On? Bot: No."}
    data = read({"query": "On?"} | sides, encoder=PairEncoder)
    assert data.texts == [f"{side}<|endoftext|>" for side in sides.values()]
    data = read({"prompt": "Answer:", "completion": " Yes.", "context": "The timetable"})
    assert (data.texts, data.unused) == (["Answer: Yes.<|endoftext|>"], ["columns not used: context"])


def test_a_scored_completion_that_is_text_stays_text(read):
    text = json.dumps([YES])
    row = {"prompt": "On?", "completions": [{"score": 1, "completion": text}, {"score": 0, "completion": "No."}]}
    assert read(row, encoder=PairEncoder).learned[0] == [f"{text}<|im_end|>"]


def test_a_gemini_tool_may_be_json_text_and_a_results_other_keys_are_named(read):
    row = gemini_agent("systemInstruction", "functionDeclarations", "functionCall", "functionResponse")
    expected = read(row).texts
    row["tools"] = list(map(json.dumps, row["tools"]))
    row["contents"][2]["parts"][0]["functionResponse"]["scheduling"] = "SILENT"
    assert (read(row).texts, read(row).unused) == (expected, ["message keys not used: scheduling"])


def test_only_a_reward_model_uses_a_margin(read):
    row = {"prompt": "On?", "chosen": "Yes.", "rejected": "No.", "margin": 2}
    assert read(row, encoder=PairEncoder).unused == ["columns not used: margin"]
    assert read(row, encoder=RewardEncoder).unused == []


def test_rl_leaves_marks_to_the_rewards_and_drops_an_empty_question(read):
    columns = {"label": False, "weight": 0.5, "image": "python:3.11", "context": "The timetable"}
    history = [ASKED, NO | {"weight": 0.1}, AGAIN]
    rows = [{"prompt": "On?"} | columns, {"prompt": history}, {"prompt": [{"role": "user"}]}]
    data = read(*rows, encoder=PROMPTS)
    assert data.samples[0].extra[:2] == ("On?", columns) and len(data.samples) == 2
    assert (data.counts, data.unused) == ({"blank": 1}, ["columns left to the rewards: label, weight, image, context"])


def test_rl_counts_the_tools_of_a_row_that_the_recipes_replace(read):
    rows = [{"prompt": [ASKED], "tools": [tool]} for tool in (TIDE, {"name": "tide"}, {"name": "wind"})]
    data = read(*rows, encoder=partial(PROMPTS, tools=TOOLS))
    assert data.texts == [data.rendered([ASKED], tools=TOOLS, add_generation_prompt=True)] * 3
    assert data.counts == {"other_tools": 2}


@pytest.mark.parametrize("kind", KINDS)
def test_a_rows_template_variables_are_read_in_every_task(kind, tmp_path):
    variables = [{"enable_thinking": False}, {"effort": "low"}]
    base = {"prompt": [ASKED], "completion": [YES], "chosen": [YES], "rejected": [NO]}
    path = write(tmp_path, kind, [base | {"chat_template_kwargs": x} for x in variables])
    for encoder in (TextEncoder, PairEncoder, PROMPTS):
        _, corpus = open_corpus({"model.config_path": SAMPLE, "data.train_path": path}, encoder)
        for record, expected in zip(corpus.sources[0].records(), variables, strict=True):
            chats, extra = corpus.encoder.parse(record.decode())
            assert [chat.template_kwargs for chat in chats] == [expected] * corpus.encoder.sequences
            assert encoder is not PROMPTS or extra.template_kwargs == expected


@pytest.mark.parametrize("kind", KINDS)
def test_start_up_and_inspect_name_what_is_not_used(kind, tmp_path, caplog, capsys, monkeypatch):
    messages = [ASKED | {"name": "Morag"}, YES | {"mood": "calm", "refusal": None, "weight": 1}]
    path = write(tmp_path, kind, [{"messages": messages, "system": "Be brief", "rejected_response": "No."}] * 3)
    logger = logging.getLogger("isotrain.data.edges.corpus")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    with caplog.at_level(logging.INFO, logger.name):
        assert main(["inspect", f"model.config_path={SAMPLE}", f"data.train_path={path}"]) == 0
    phrases = ["columns not used: rejected_response", "message keys not used: name, mood"]
    assert caplog.messages == [f"In the data's first rows, {'; '.join(phrases)}."]
    assert [line.strip() for line in capsys.readouterr().out.splitlines()[-2:]] == phrases


def test_inspect_names_what_only_a_later_row_has(tmp_path, capsys):
    rows = [{"messages": FERRY}] * 70 + [{"messages": [ASKED, YES | {"mood": "calm"}], "rating": 1}]
    assert main(["inspect", f"model.config_path={SAMPLE}", f"data.train_path={write(tmp_path, 'jsonl', rows)}"]) == 0
    last_lines = [line.strip() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert last_lines == ["columns not used: rating", "message keys not used: mood"]


def test_a_checkpoint_that_waits_on_rows_which_are_now_dropped_resumes(tmp_path, monkeypatch):
    rows = [{"question": f"Is ferry {number} on?", "answer": "Yes.", "label": number % 3 > 0} for number in range(90)]
    config, corpus = corpus_of(write(tmp_path, "jsonl", rows), data__max_seq_len=64, train__global_batch_size=1)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(TextEncoder, "screen", lambda *_: True)
        first = next(Stream(corpus, config.train, range(1)))
    state = first.snapshots[0].to_json()
    with pytest.raises(UserError, match="changed or reordered"):
        next(Stream(corpus, config.train, range(1), [state]))

    def numbers(steps):
        texts = [corpus.tokenizer.decode(sample.ids) for step in steps for row in step.rows for sample in row]
        return sorted(int(re.search(r"ferry (\d+)", text)[1]) for text in texts)

    del state["reading"]
    rest = list(itertools.islice(Stream(corpus, config.train, range(1), [state]), 90))
    assert numbers(rest) == [number for number in range(90) if number % 3 and number not in numbers([first])]
    assert rest[0].counts["reread"] == 1
    assert sum(step.epoch_progress for step in [first, *rest]) == ONE_EPOCH


def test_the_names_of_unused_columns_are_few_and_harmless(read):
    (phrase,) = read({"text": "a", "\x1b[2J": 1} | {f"c{number}": 1 for number in range(30)}).unused
    assert phrase.startswith("columns not used: \\x1b[2J, c0, ") and phrase.endswith("c10 and 19 more")


@pytest.mark.parametrize("kind", ["parquet", "file.arrow"])
def test_newly_read_columns_change_no_rows_size_unless_they_dwarf_it(kind, read):
    """Sizes decide where shuffling windows end, so a stored run's batches depend on them."""

    def size(**more):
        return read({"messages": FERRY} | more, kind=kind, skip_bad_rows=True).records[0].size

    text_bytes = sum(len(message["role"] + message["content"]) for message in FERRY)
    assert size() == size(prompt="Is the ferry on?", label=True, chat_template_kwargs={"x": 1}) == text_bytes
    assert size(images=[{"bytes": bytes(100_000)}]) >= 50_000


def test_a_title_that_spells_a_columns_name_is_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("History\nquestion,answer\nIs the ferry on?,Yes.\n")
    data = Data(tmp_path / "a.csv")
    assert data.texts == [data.rendered(FERRY)]


def test_an_answer_that_is_only_json_stays_text(read):
    answer = '[{"type": "port", "call_id": 7, "parts": ["pier"]}]'
    assert read({"question": "On?", "answer": answer}).learned == [[f"{answer}<|im_end|>"]]
