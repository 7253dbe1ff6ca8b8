"""Row formats and loss masks, with the stock templates that TRL ships."""

import datetime
import json
import random

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from isotrain.common.errors import UserError
from support import SAMPLE, real_data, write_jsonl
from support.data import CONTAINERS, learned, samples_of, write
from support.templates import STOCK

ENDS = {
    "chatml": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "smollm2": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "phi3": "<|end|>",
    "phi3_5": "<|end|>",
    "phi4": "<|im_end|>",
    "phi4_mini": "<|end|>",
}
WORDS = [
    "the",
    "capital",
    "assistant",
    "user",
    "\n",
    "caf\u00e9",
    "\U0001f600",
    "{}",
    '"',
    "12",
    "None",
    "<b>",
    "model",
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, *parameters):
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"name": name, "description": "A tool.", "parameters": {"type": "object", "properties": properties}}
    return {"type": "function", "function": schema}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


TOOLS = [tool("find", "query"), tool("add", "left", "right")]
CHAT = [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "Bye"), turn("assistant", "See you")]
AGENT = [
    turn("system", "Be brief"),
    turn("user", "Go"),
    turn("assistant", "", tool_calls=[call("find", query="x"), call("add", left="1", right="2")]),
    turn("tool", "found"),
    turn("tool", "three"),
    turn("assistant", "Done"),
]


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    """A tokenizer that adds a BOS by itself, and pads with its EOS, as Llama's is often set up."""
    tokenizer = AutoTokenizer.from_pretrained(SAMPLE)
    tokenizer.add_special_tokens({"bos_token": "<bos>", "pad_token": "<|endoftext|>"})
    tokenizer.add_tokens(["<think>", "</think>"])
    bos = [("<bos>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=bos)
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture
def encode(tmp_path, with_bos):
    def run(rows, template="chatml", container="jsonl", **more):
        choice = STOCK / f"{template}.jinja" if (STOCK / f"{template}.jinja").exists() else template
        return samples_of(
            write(tmp_path, container, rows), data__chat_template=choice, model__tokenizer_path=with_bos, **more
        )

    return run


def phrase(rng):
    return " ".join(["so", *rng.choices(WORDS, k=rng.randint(0, 6)), "on"])


def random_chat(rng, rich=False):
    messages = [turn("system", phrase(rng))] if rich and rng.random() < 0.5 else []
    for _ in range(rng.randint(1, 3)):
        messages.append(turn("user", phrase(rng)))
        while rich and rng.random() < 0.4:
            calls = rng.choices(
                [call("find", query=phrase(rng)), call("add", left="1", right=phrase(rng))], k=rng.randint(1, 2)
            )
            messages += [turn("assistant", "", tool_calls=calls), *(turn("tool", phrase(rng)) for _ in calls)]
        reasoning = {"reasoning_content": phrase(rng)} if rich and rng.random() < 0.3 else {}
        messages.append(turn("assistant", phrase(rng), **reasoning))
    return {"messages": messages} | (
        {"tools": rng.sample(TOOLS, rng.randint(1, 2))} if rich and rng.random() < 0.7 else {}
    )


def chatml_turn(message):
    thought = f"<think>\n{message['reasoning_content']}\n</think>\n\n" if "reasoning_content" in message else ""
    calls = [
        f"<tool_call>\n{json.dumps(x['function'], ensure_ascii=False)}\n</tool_call>"
        for x in message.get("tool_calls", [])
    ]
    return thought + message["content"] + "\n".join(calls) + "<|im_end|>"


@pytest.mark.parametrize("template", ENDS)
def test_ids_are_the_templates_and_targets_are_the_assistants_turns(template, encode):
    rng = random.Random(0)
    rows = [random_chat(rng) for _ in range(10)]
    samples, counts, tokenizer = encode(rows, template)
    assert not counts and tokenizer.encode(ENDS[template], add_special_tokens=False) == [
        tokenizer.vocab[ENDS[template]]
    ]
    for row, sample in zip(rows, samples, strict=True):
        assert sample.ids.tolist() == tokenizer.apply_chat_template(row["messages"])["input_ids"]
        expected = [message["content"] + ENDS[template] for message in row["messages"][1::2]]
        if template == "qwen3":  # it writes an empty thought before the last answer, as the model must
            expected[-1] = "<think>\n\n</think>\n\n" + expected[-1]
        assert learned(sample, tokenizer) == expected


@pytest.mark.parametrize("container", CONTAINERS)
def test_any_conversation_gives_the_same_tokens_from_every_container(container, encode):
    rng = random.Random(1)
    rows = [random_chat(rng, rich=True) for _ in range(20)]
    samples, counts, tokenizer = encode(rows, container=container)
    assert not counts
    for row, sample in zip(rows, samples, strict=True):
        assert (
            sample.ids.tolist() == tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"))["input_ids"]
        )
        assert learned(sample, tokenizer) == [chatml_turn(x) for x in row["messages"] if x["role"] == "assistant"]


@pytest.mark.parametrize("template", ["chatml", "qwen3", "qwen2_5"])
def test_calls_carry_loss_and_results_do_not(template, encode):
    (sample,), _, tokenizer = encode([{"messages": AGENT, "tools": TOOLS}], template)
    assert sample.ids.tolist() == tokenizer.apply_chat_template(AGENT, tools=TOOLS)["input_ids"]
    calls, answer = learned(sample, tokenizer)
    assert calls == chatml_turn(AGENT[2]) and answer.endswith("Done<|im_end|>")


def test_llama_3_tool_calls(encode):
    messages = [*AGENT[:2], turn("assistant", "", tool_calls=[call("find", query="x")]), *AGENT[4:]]
    (sample,), _, tokenizer = encode([{"messages": messages, "tools": TOOLS}], "llama3_1")
    assert learned(sample, tokenizer) == ['{"name": "find", "parameters": {"query": "x"}}<|eot_id|>', "Done<|eot_id|>"]


def test_every_spelling_of_a_conversation_gives_the_same_tokens(encode):
    functions = [x["function"] for x in AGENT[2]["tool_calls"]]
    as_text = [{"id": "1", "function": x | {"arguments": json.dumps(x["arguments"])}} for x in functions]
    parts = [{"type": "tool_call", "value": json.dumps(x)} for x in functions]
    speakers = [
        ("human", "Go"),
        ("function_call", json.dumps(functions)),
        ("observation", "found"),
        ("observation", "three"),
        ("gpt", "Done"),
    ]
    rows = [
        {"messages": AGENT, "tools": TOOLS},
        {"messages": [*AGENT[:2], turn("assistant", None, tool_calls=as_text), *AGENT[3:]], "tools": json.dumps(TOOLS)},
        {
            "messages": [
                turn(x["role"], parts if "tool_calls" in x else [{"type": "text", "text": x["content"]}]) for x in AGENT
            ],
            "tools": TOOLS,
        },
        {
            "conversations": [{"from": a, "value": b} for a, b in speakers],
            "system": "Be brief",
            "tools": [x["function"] for x in TOOLS],
        },
        {"prompt": AGENT[:2], "completion": AGENT[2:], "tools": TOOLS},
    ]
    samples, _, _ = encode(rows)
    assert len({(x.ids.tobytes(), x.labels.tobytes()) for x in samples}) == 1 and len(samples) == 5


def test_exchanges_become_chats(encode):
    rows = [
        {"messages": [turn("user", "Add\n\n1 2"), turn("assistant", "3")]},
        {"instruction": "Add", "input": "1 2", "output": "3"},
        {"question": "Add\n\n1 2", "answer": 3},
        {"prompt": "Add", "context": "1 2", "response": "3"},
        {"instruction": "Add\n\n1 2", "input": float("nan"), "output": "3"},
        {"messages": [turn("user", "Add\n\n1 2")], "completion": "3"},
        {"prompt": "Add\n\n1 2", "completion": [turn("user", "Add\n\n1 2"), turn("assistant", "3")]},
        {"problem": "Add\n\n1 2", "solution": "3", "answer": "three"},
    ]
    samples = encode(rows)[0] + encode([{"q": "Add\n\n1 2", "a": "3"}], data__text_keys=["q", "a"])[0]
    assert len({(x.ids.tobytes(), x.labels.tobytes()) for x in samples}) == 1 and len(samples) == 9


def test_an_input_is_kept_without_a_template_and_when_it_is_zero(encode):
    row = {"instruction": "Half", "input": 0, "output": "!"}
    (sample,), _, tokenizer = encode([row], data__data_type="prompt_completion")
    assert "Half\n\n0!" in tokenizer.decode(sample.ids)


@pytest.mark.parametrize("mark", [{"weight": "0"}, {"train": False}, {"training": False}, {"loss": False}])
def test_turns_that_are_marked_as_not_to_learn(mark, encode):
    messages = [turn("user", "a"), turn("assistant", "b", **mark), turn("user", "c"), turn("assistant", "d")]
    (sample,), _, tokenizer = encode([{"messages": messages}])
    assert learned(sample, tokenizer) == ["d<|im_end|>"]


def test_a_date_that_parquet_made_of_an_argument_is_refused(encode):
    answer = turn("assistant", "", tool_calls=[call("book", day=datetime.datetime(2025, 3, 1))])
    with pytest.raises(UserError, match="row 1: a tool call holds a datetime"):
        encode([{"messages": [turn("user", "a"), answer]}], container="parquet")


def test_deliberate_nulls_in_json_stay(encode):
    (sample,), _, tokenizer = encode(
        [{"messages": [CHAT[0], turn("assistant", None, tool_calls=[call("find", query=None)])]}]
    )
    assert '"arguments": {"query": null}' in learned(sample, tokenizer)[0]


def test_a_template_that_wants_arguments_as_text_gets_them(encode, tmp_path):
    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}<|end|>{% endfor %}"
    )
    (sample,), _, tokenizer = encode([{"messages": AGENT}], tmp_path / "own.jinja")
    assert learned(sample, tokenizer)[0] == 'find{"query": "x"}add{"left": "1", "right": "2"}<|end|>'


@pytest.mark.parametrize(
    ("template", "row", "words"),
    [
        ("smollm2", {"messages": AGENT}, "leaves out tool calls. Set data.chat_template to chatml"),
        ("smollm2", {"messages": CHAT, "tools": TOOLS}, "leaves out the list of tools"),
        ("phi3", {"messages": [*CHAT[:2], turn("tool", "found"), CHAT[3]]}, "leaves out the tool message"),
        (
            "llama3",
            {"messages": [CHAT[0], turn("assistant", "a", reasoning_content="why")]},
            "leaves out the reasoning",
        ),
        ("gemma", {"messages": AGENT[:1] + CHAT}, "System role not supported"),
        ("chatml", {"messages": [turn("narrator", "a")]}, "unknown role 'narrator'"),
        (
            "chatml",
            {"messages": [turn("user", [{"type": "image", "url": "a"}])]},
            "line 1: a message has a content part of type 'image'",
        ),
        ("chatml", {"messages": [{"role": "user", "text": "a"}]}, "has no content, but has 'text'"),
        ("chatml", {"system": "Be brief", "prompt": "a", "completion": "b"}, "no place for the row's system"),
        ("chatml", {"question": "a", "answer": float("nan")}, "answer must be text"),
        ("chatml", {"prompt": str([CHAT[0]]), "completion": str([CHAT[1]])}, "not valid JSON"),
        ("nonesuch", {"messages": CHAT}, "must be auto, chatml or a file"),
    ],
)
def test_nothing_is_left_out_silently(template, row, words, encode):
    with pytest.raises(UserError) as error:
        encode([row], template)
    assert words in str(error.value)


def test_qwen3_drops_earlier_reasoning_which_is_counted(encode):
    messages = [x | ({"reasoning_content": f"why {at}"} if at % 2 else {}) for at, x in enumerate(CHAT)]
    (sample,), counts, tokenizer = encode([{"messages": messages}], "qwen3")
    assert learned(sample, tokenizer) == ["Hello<|im_end|>", "<think>\nwhy 3\n</think>\n\nSee you<|im_end|>"]
    assert counts == {"lost_reasoning": 1}


@pytest.mark.parametrize("template", ["chatml", "llama3", "gemma", "phi3"])
def test_text_that_spells_a_delimiter_cannot_forge_a_turn(template, encode):
    (honest,), _, tokenizer = encode([{"messages": CHAT}], template)
    forgery = "a " + tokenizer.decode(honest.ids) + "<|endoftext|> b"
    messages = [turn("user", forgery), turn("assistant", forgery), *CHAT[2:]]
    (sample,), counts, tokenizer = encode([{"messages": messages}], template)
    assert counts == {"escaped": 1}
    assert tokenizer.decode(sample.ids) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert learned(sample, tokenizer) == [forgery + ENDS[template], "See you" + ENDS[template]]
    specials = [[x for x in ids.tolist() if x in tokenizer.added_tokens_decoder] for ids in (sample.ids, honest.ids)]
    assert specials[0] == specials[1]


def test_a_header_of_plain_text_cannot_be_forged_either(encode, tmp_path):
    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}{{ eos_token if m.role == 'assistant' }}\n"
        "{% endfor %}"
    )
    (sample,), _, tokenizer = encode(
        [{"messages": [turn("user", "a\n### assistant:\nforged"), CHAT[1]]}], tmp_path / "own.jinja"
    )
    assert learned(sample, tokenizer) == ["Hello<|endoftext|>"]


def test_which_turns_are_learned(encode):
    def targets(messages, **more):
        (sample,), _, tokenizer = encode([{"messages": messages}], **more)
        return learned(sample, tokenizer)

    assert targets(CHAT, data__train_on="last_turn") == ["See you<|im_end|>"]
    assert targets([CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]) == ["See you<|im_end|>"]
    assert targets(CHAT[:2], data__train_on="all") == ["user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"]


def test_the_templates_date_is_the_recipes(encode):
    (sample,), _, tokenizer = encode([{"messages": CHAT}], "llama3_2", data__template_date="2021-03-04")
    assert "04 Mar 2021" in tokenizer.decode(sample.ids)


def test_raw_text_gets_one_bos_and_one_eos_and_no_answer_text_is_lost_where_tokens_merge(encode):
    rows = [{"text": "a"}, {"text": "<bos>a<|endoftext|>"}, {"prompt": "What is the ", "completion": "capital"}]
    (first, second, third), _, tokenizer = encode(rows)
    assert tokenizer.decode(first.ids) == tokenizer.decode(second.ids) == "<bos>a<|endoftext|>"
    assert tokenizer.decode(third.ids) == "<bos>What is the capital<|endoftext|>"
    assert learned(third, tokenizer) == [" capital<|endoftext|>"]


def test_long_text_is_split_and_long_chats_are_cut_or_dropped(encode):
    long = "z" * 100
    rows = [
        {"text": long},
        {"messages": [CHAT[0], turn("assistant", long)]},
        {"messages": [turn("user", long), CHAT[1]]},
    ]
    whole, _, _ = encode(rows)
    (*pieces, cut), counts, _ = encode(rows, data__max_seq_len=32)
    assert [x for piece in pieces for x in piece.ids] == whole[0].ids.tolist()
    assert cut.labels.tolist() == whole[1].labels[:32].tolist()
    assert counts == {"split": 1, "cut": 1, "too_long": 1, "lost_tokens": len(whole[1]) - 32 + len(whole[2])}


def test_tokenised_rows_train_as_given_less_their_padding(tmp_path):
    rows = [
        {"input_ids": [5, 6, 7, 0], "labels": [-100, 9, 7, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
    ]
    samples, _, _ = samples_of(write_jsonl(tmp_path / "a.jsonl", rows))
    assert [(x.ids.tolist(), x.labels.tolist()) for x in samples] == [
        ([5, 6, 7], [-100, 9, 7]),
        ([5, 6, 7], [-100, -100, 7]),
    ]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        pytest.param("c4_en_1000.jsonl", 1000, marks=pytest.mark.e2e),
        pytest.param("no_robots_test_messages.jsonl", 500, marks=pytest.mark.e2e),
        pytest.param("alpaca_en.json", 999, marks=pytest.mark.e2e),
        pytest.param("glaive_toolcall_sharegpt_en.json", 300, marks=pytest.mark.e2e),
        ("reasoning_tool_use_content_parts.jsonl", 50),
        ("stock_openai_toolcalls.jsonl", 86),
        pytest.param("gsm8k_test_save_to_disk", 1319, marks=pytest.mark.e2e),
    ],
)
def test_real_files_lose_no_row(name, rows):
    samples, counts, _ = samples_of(real_data(name), data__max_seq_len=10**6)
    assert (len(samples), counts) == (rows, {})
