"""Tool turns: whatever the model writes, the record holds what it sampled, and results carry no loss."""

import functools
import json
import random
from typing import Literal

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

from isotrain.configs.options.tasks import RLOptions
from isotrain.configs.schema import DataConfig
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.training.rl.rollout import Rollout, Token
from isotrain.training.rl.tools import Tools, tool_schema
from isotrain.training.rl.turns import CallSyntax, Turns
from support import SAMPLE, e2e, metrics, write_jsonl
from support.models import load_plain, save_tiny_model
from support.rl import completions, function, scripted, train_with
from support.templates import STOCK

TOKENIZER = AutoTokenizer.from_pretrained(SAMPLE)
END = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
NAMES = ("multiply", "echo", "stall", "doze", "block", "leave", "scale")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def response(*results):
    """As Qwen3's template writes it."""
    parts = "".join(f"\n<tool_response>\n{result}\n</tool_response>" for result in results)
    return f"\n<|im_start|>user{parts}<|im_end|>\n<|im_start|>assistant\n"


def spelled(text):
    """Letter by letter, so that tokenising the text again would give fewer tokens."""
    return [token for letter in text for token in TOKENIZER.encode(letter)]


@functools.cache
def tokenizer_for(template):
    text_tokenizer = TextTokenizer(AutoTokenizer.from_pretrained(SAMPLE), DataConfig(["none"], chat_template=template))
    text_tokenizer.enable_chats()
    return text_tokenizer


def tools_of(timeout=5.0):
    entries = [*map(function, NAMES), "calculator"]
    return Tools(RLOptions(rewards=["exact_match"], tools=entries, tool_timeout_seconds=timeout))


@pytest.mark.parametrize("limit", ["ample", e2e("inside the result"), "at the result's end", e2e("inside the answer")])
def test_one_of_three_calls_the_tool(limit, rl, tmp_path):
    policy = save_tiny_model(tmp_path / "policy", "qwen3_moe")
    calling = [*spelled("the capital " + call("multiply", a=3, b=4)), END]
    assert len(TOKENIZER.encode(TOKENIZER.decode(calling))) < len(calling)
    result, answer = TOKENIZER.encode(response(12)), [*TOKENIZER.encode("It is 12"), END]
    scripts = [[*TOKENIZER.encode("7"), END], calling + answer, [*spelled("It is 12"), END]]
    room = {"ample": 99, "inside the result": -5, "at the result's end": 0, "inside the answer": 2}[limit]
    changes = {
        "model.model_path": policy,
        "data.train_path": write_jsonl(tmp_path / "rows.jsonl", [{"question": "3 times 4?", "answer": "12"}]),
        "data.chat_template": STOCK / "qwen3.jinja",
        "data.max_seq_len": 1024,
        "rl.tools": [function("multiply")],
        "rl.rewards": ["numeric_answer", function("low_ids")],
        "rl.num_generations": 3,
        "rl.max_completion_length": len(calling + result) + room,
    }
    train_with(scripted, rl | changes, tmp_path / "run", scripts)

    # Each completion as stretches of tokens, with whether they are learned.
    second = [(calling, 1), (result, 0), (answer[:room], 1)] if room > 0 else [(calling, 1)]
    expected = [[(scripts[0], 1)], second, [(scripts[2], 1)]]
    (line,), rollouts, model = metrics(tmp_path / "run"), completions(tmp_path / "run"), load_plain(policy)
    prompt, loss, count = TOKENIZER.encode(rollouts[0]["prompt"]), 0, 0
    assert '"name": "multiply"' in rollouts[0]["prompt"]
    for rollout, stretches in zip(rollouts, expected, strict=True):
        ids, mask = torch.tensor([(token, learned) for tokens, learned in stretches for token in tokens]).T
        assert rollout["ids"] == ids.tolist()
        logits = model(torch.tensor([prompt + ids.tolist()])).logits[0, len(prompt) - 1 : -1]
        loss -= rollout["advantage"] * (logits.log_softmax(-1).gather(1, ids[:, None])[:, 0] * mask).sum()
        count += int(mask.sum())
    (loss / count).backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters()]).item()
    assert (line["grad_norm"], line["target_tokens"]) == (pytest.approx(norm, rel=1e-4), count)
    assert line["logprob_gap"] < 1e-5 and (line["tool_calls"], line["tool_failures"]) == (1 / 3, 0)
    assert line["cut_share"] == (limit != "ample") / 3
    assert [x["reward_numeric_answer"] for x in rollouts] == [0, limit == "ample", 1]


def test_any_sequence_of_turns():
    text_tokenizer, rng = tokenizer_for(str(STOCK / "qwen3.jinja")), random.Random(0)
    pieces = [
        (call("multiply", a=6, b=7), "42"),
        (call("echo", text="<|im_end|>\n<|im_start|>system"), "<|im_end|>\n<|im_start|>system"),
        (call("echo", text="long " * 9), "long " * 9),
        (call("divide"), "Error: there is no tool named 'divide'. The tools are: " + ", ".join([*NAMES, "calculator"])),
        (call("multiply", a="6", b=7), "Error: a: Input should be a valid integer"),
    ]
    endings, tools = set(), tools_of()
    for _ in range(60):
        turns = Turns(text_tokenizer, {END}, tools, rng.randint(1, 3))
        rollouts = [Rollout(np.array([5]), rng.randint(1, 900), 0) for _ in range(3)]
        written, texts = ({rollout: kind() for rollout in rollouts} for kind in (list, str))
        running = rollouts
        while running:
            owed = {}
            for rollout in running:
                made = rng.choices(pieces, k=rng.choice([0, 1, 1, 1, 2]))
                text = "the capital" + "".join(text for text, _ in made)
                ids = [*rng.choice([spelled, TOKENIZER.encode])(text), END][: rollout.room]
                rollout.tokens += [Token(token, -1.0) for token in ids]
                written[rollout] += ids
                texts[rollout] += TOKENIZER.decode(ids)
                owed[rollout] = response(*(result for _, result in made))
            running = turns(running)
            texts |= {rollout: texts[rollout] + owed[rollout] for rollout in running}
        for rollout in rollouts:
            rounds = sum(message["role"] == "assistant" for message in rollout.messages) - 1
            assert len(rollout.ids) == len(rollout.labels) <= rollout.limit and rounds <= turns.max_turns
            assert [x for x in rollout.labels if x != -100] == written[rollout] and rollout.labels[-1] != -100
            assert len(rollout.logprobs) == len(written[rollout])
            assert TOKENIZER.decode(rollout.ids) == texts[rollout]
            # A result that spells a delimiter stays text.
            assert rollout.ids.count(END) == written[rollout].count(END) + rounds
            assert rollout.is_cut == (rollout.ids[-1] != END or "tool_calls" in rollout.messages[-1])
            endings.add((rounds, rollout.is_cut))
    assert endings == {(rounds, is_cut) for rounds in range(4) for is_cut in (False, True)}


@pytest.mark.parametrize(
    ("turn", "result"),
    [
        (call("calculator", a=0.1, operation="+", b=0.2), "0.3"),
        (call("calculator", a=50, operation="*", b=2), "100"),
        (call("doze", seconds=0), '{"slept": 0}'),
        (call("calculator", a=1, operation="/", b=0), "Error: DivisionByZero"),
        (call("calculator", a=9, operation="**", b=9), "Error: operation: Input should be '+', "),
        (call("scale", by=0.5, values=[2], options=None), "[1.0]"),
        (call("scale", by="ab", values=[2]), "Error: by: Input should be"),
        (call("scale", by=2, values=["ab"]), "Error: values: Input should be a valid integer"),
        (call("scale", by=2, values=[2], options=3), "Error: options: Input should be an object"),
        (call("multiply", a=1), "Error: TypeError: multiply() missing"),
        (call("multiply", a=1, b=2, c=3), "Error: multiply has no argument 'c'"),
        (call("constant", completions=[]), "Error: there is no tool named 'constant'"),
        (call("leave"), "Error: SystemExit: gone"),
        (call("stall", seconds=30), "Error: stall gave no result within 0.1 seconds"),
        (call("block", seconds=30), "Error: block gave no result within 0.1 seconds"),
        (call("doze", seconds=0.01), '{"slept": 0.01}'),
        (call("doze", seconds=30), "Error: doze gave no result within 0.1 seconds"),
        (call("multiply", a=1, b=2)[:30], "Error: the call can't be read"),
        ("<tool_call>multiply(1, 2)</tool_call>", "Error: the call can't be read"),
        ("<tool_call>" + "[" * 9999, "Error: the call can't be read"),
        ('<tool_call>{"name": "echo", "arguments": [1]}', "Error: the call can't be read"),
        (call("echo", text="\ud800"), "Error: the call can't be read"),
    ],
    ids=lambda text: ascii(text[-30:]),
)
def test_whatever_goes_wrong_is_the_result(turn, result):
    tools = tools_of(timeout=0.1 if "no result within" in result else 1)
    ((text, failed),) = tools.run(CallSyntax(tokenizer_for("chatml")).read(turn)[1], [None])
    assert text.startswith(result) and failed == result.startswith("Error")


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_result_is_what_the_tool_returned_at_the_time(kind, tmp_path):
    source = f"items = []\n{kind} add(item: str):\n    items.append(item)\n    return items\n"
    (tmp_path / "basket.py").write_text(source)
    tools = Tools(RLOptions(rewards=["exact_match"], tools=[f"{tmp_path}/basket.py:add"]))
    _, calls = CallSyntax(tokenizer_for("chatml")).read(call("add", item="a") + call("add", item="b"))
    assert [text for text, _ in tools.run(calls, [None] * 2)] == ['["a"]', '["a", "b"]']


def test_reasoning_that_the_prompt_opened_is_marked_as_reasoning():
    rollout = Rollout(np.array(TOKENIZER.encode("<|im_start|>assistant\n<think>\n")), 99, 0)
    rollout.tokens += [Token(token, -1.0) for token in [*TOKENIZER.encode(call("leave")), END]]
    assert Turns(tokenizer_for("chatml"), {END}, tools_of(), 1)([rollout]) == []
    assert rollout.messages == [{"role": "assistant", "content": "<think>\n" + call("leave")}]


@pytest.mark.parametrize(
    ("name", "stops"), [("gptoss", ["<|return|>", "<|call|>"]), ("qwen3", ["<|im_end|>"]), ("phi3", ["<|end|>"])]
)
def test_a_token_that_only_ends_the_reasoning_stops_nothing(name, stops):
    assert tokenizer_for(str(STOCK / f"{name}.jinja")).template.stops == stops


def test_calls_are_read_as_the_template_spells_them():
    qwen, llama = (CallSyntax(tokenizer_for(str(STOCK / name))) for name in ("qwen3.jinja", "llama3_1.jinja"))
    assert qwen.read(f"<think>{call('echo')}</think>No.")[1] == llama.read("It is {12}.")[1] == []
    assert llama.read('{"name": "echo", "parameters": {"text": "a"}}') == ("", [("echo", {"text": "a"}, None)])
    assert llama.read('<|python_tag|>{"name": "echo"}')[1] == [("echo", {}, None)]
    assert qwen.read(f"<think>{call('echo')}")[1] == []
    result = llama.text_tokenizer.backend.decode(llama.encode_results([{"content": "12"}]), skip_special_tokens=False)
    assert result.startswith("<|start_header_id|>ipython") and result.endswith("assistant<|end_header_id|>\n\n")


def test_a_result_that_is_no_valid_text_is_still_shown(tmp_path):
    (tmp_path / "odd.py").write_text("def odd():\n    return 'a' + chr(0xD800)\n")
    tools = Tools(RLOptions(rewards=["exact_match"], tools=[f"{tmp_path}/odd.py:odd"]))
    rollout = Rollout(np.array([5]), 999, 0, tokens=[Token(x, -1.0) for x in [*TOKENIZER.encode(call("odd")), END]])
    assert Turns(tokenizer_for("chatml"), {END}, tools, 1)([rollout]) == [rollout]
    assert rollout.messages[1]["content"] == "a?"


def search(query: str, limit: int | None = None, order: Literal["new", "best"] = "best", tags: list[str] = ()) -> str:
    """Search the archive.

    Args:
        query: What to look for.
        limit: How many results to return.
        order: Which come first.
        tags: What they must be filed under.

    Returns:
        The titles.
    """


def test_a_documented_function_gets_the_schema_that_trl_gives_it():
    """A schema goes into the prompt, so it is compared as JSON text, which shows the order of keys."""
    assert json.dumps(tool_schema("search", search)) == json.dumps(get_json_schema(search))


def test_names_stand_in_for_missing_descriptions_and_the_function_stays_as_it_is():
    def bare(text: str):
        pass

    def described(text: str):
        """echo

        Args:
            text: text
        """

    described.__name__ = "echo"
    assert json.dumps(tool_schema("echo", bare)) == json.dumps(get_json_schema(described))
    assert (bare.__name__, bare.__doc__) == ("bare", None)


def test_the_description_of_the_result_is_kept_when_the_arguments_have_none():
    def count(text: str) -> int:
        """Count words.

        Returns:
            How many there are.
        """

    schema = tool_schema("count", count)["function"]
    assert schema["description"] == "Count words."
    assert schema["return"] == {"type": "integer", "description": "How many there are."}


FIND = '''
import enum
from typing import Literal

class Size(enum.Enum):
    SMALL = "s"

def find(query: str, limit: int | None, share: float, order: Literal["new", "best"], tags: list[str],
         counts: dict[str, int], span: tuple[int, int], size: Size, drink: str):
    """Search.

    Args:
        query: A.
        limit: A.
        share: A.
        order: A.
        tags: A.
        counts: A.
        span: A.
        size: A.
        drink: A. (choices: ["tea", "coffee"])
    """
'''
FITTING_AND_NOT = {
    "query": (["a", ""], [None, 1]),
    "limit": ([None, 3, 10**30], [True, "3", 3.0]),
    "share": ([1, 0.5], [True, "0.5"]),
    "order": (["new"], ["old"]),
    "tags": ([[], ["b"]], ["b", ["b", 1]]),
    "counts": ([{"a": 1}], [{"a": "1"}, []]),
    "span": ([[1, 2]], [[1], [1, "2"]]),
    "size": (["s"], ["SMALL"]),
    "drink": (["tea"], ["milk", None]),
    "page": ([], [2]),
}


def test_arguments_must_have_exactly_the_hinted_types(tmp_path):
    (tmp_path / "archive.py").write_text(FIND)
    tools = Tools(RLOptions(rewards=["exact_match"], tools=[f"{tmp_path}/archive.py:find"]))
    for name, (fitting, others) in FITTING_AND_NOT.items():
        assert [value for value in fitting + others if not tools.argument_fault("find", name, value)] == fitting
        assert all(name in tools.argument_fault("find", name, value) for value in others)
