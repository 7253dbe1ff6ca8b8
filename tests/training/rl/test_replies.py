"""Every stock template's calls and reasoning, read back from what transformers renders."""

from collections import Counter

import pytest
import torch
from transformers import AutoTokenizer
from trl.chat_template_utils import add_response_schema

from isotrain.common.errors import UserError
from isotrain.configs.options.tasks import RLOptions
from isotrain.configs.schema import DataConfig
from isotrain.data.rows.formats import Chat
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.training.rl.rollout import Rollout, Token
from isotrain.training.rl.tools import Tools
from isotrain.training.rl.turns import Turns
from support import SAMPLE, metrics, quick_only, write_jsonl
from support.models import load_plain, save_tiny_model
from support.rl import completions, earns, function, scripted, train_with
from support.templates import STOCK, assistant, save_stock_tokenizer, user

# One template of each syntax.
FAMILIES = [
    "qwen3",
    "llama3_1",
    "qwen3_5_think",
    "qwen3_coder_v2",
    "glm4moe",
    "glm5_3",
    "gptoss",
    "gemma4",
    "mistral_large_4",
    "inkling",
]
FAMILIES += [
    "lfm2_2_5",
    "lfm2_2_5_v3",
    "olmo3_instruct",
    "deepseekv3",
    "deepseekv3_v5",
    "deepseekv4_1_flash",
    "muse_spark",
]
# These show no calls, or refuse a result.
WITHOUT_TOOLS = [
    "cohere",
    "cohere2",
    "deepseek_r1_distill",
    "deepseek_r1_distill_v2",
    "deepseekv3_v3",
    "gemma",
    "gemma3",
    "idefics2",
    "idefics3",
    "lfm2",
    "lfm2_v3",
    "llama3",
    "llama3_1_v2",
    "llava_next",
    "mistral",
    "mistral_v2",
    "mistral_v3",
    "olmo3_think",
    "olmo3_think_v2",
    "olmo3_think_v3",
    "phi3",
    "phi3_5",
    "phi4",
    "phi4_mini",
    "phi4_mini_reasoning",
    "qwen2",
    "qwen2_5_vl",
    "qwen2_base",
    "smollm2",
    "smolvlm",
    "smolvlm_v2",
]
ALL = sorted(path.stem for path in STOCK.glob("*.jinja") if not path.stem.endswith("_training"))
WITH_TOOLS = [name for name in ALL if name not in WITHOUT_TOOLS]

ASKED = user("Use note and multiply.")  # DeepSeek-V3's template leaves naming the tools to the user
TEXTS = ["Oban", "75001", "true", "", 'it\'s "so", b', "a\n  b\\n\\", "{x: [1]} (é)", "[1, 2]"]
OTHERS = {"count": -3, "share": 0.5, "is_on": False, "items": [True, None, {"a b": "c'd", "e": [1.5]}]}


def open_turns(name, folder, response_template=False):
    tokenizer = save_stock_tokenizer(folder, name)
    if response_template:
        add_response_schema(tokenizer)
    text_tokenizer = TextTokenizer(tokenizer, DataConfig(["none"]))
    text_tokenizer.enable_chats()
    tools = Tools(RLOptions(rewards=["exact_match"], tools=[function("note"), function("multiply")]))
    return Turns(text_tokenizer, set(tokenizer.convert_tokens_to_ids(text_tokenizer.template.stops)), tools, 4)


def calling(*calls):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": x, "arguments": y}} for x, y in calls])


def render(turns, *messages, prompt=False):
    chat = Chat([ASKED, *messages], list(turns.tools.schemas.values()))
    return turns.text_tokenizer.template.render(chat, Counter(), prompt)


def take_turn(turns, context, text):
    encode = turns.text_tokenizer.backend.encode
    rollout = Rollout(torch.tensor(encode(context, add_special_tokens=False).ids).numpy(), 9999, 0)
    rollout.tokens += [Token(token, -1.0) for token in encode(text, add_special_tokens=False).ids]
    turns([rollout])
    return rollout


def replay(turns, message):
    """The model writes the message just as the template does."""
    rendered = render(turns, message)
    start, stop = rendered.spans[-1]
    return take_turn(turns, rendered.text[:start], rendered.text[start:stop])


@pytest.mark.parametrize("name", quick_only(FAMILIES, among=WITH_TOOLS))
def test_a_call_is_read_back_and_its_result_follows_as_the_template_has_it(name, tmp_path):
    turns = open_turns(name, tmp_path)
    messages = [calling(("note", {"text": text})) for text in TEXTS]
    if name != "lfm2_2_5_vl_v2":  # which doesn't escape its quotes, and so writes this as two arguments
        messages.append(calling(("note", {"text": '"so", count=2'})))
    messages += [calling(("note", {"text": "a"} | OTHERS)), calling(("note", {}))]
    if not name.startswith(("llama", "gptoss")):
        messages.append(calling(("note", {"text": "first"}), ("multiply", {"a": 6, "b": 7})))
    for message in messages:
        rollout = replay(turns, message)
        said, *results = rollout.messages
        assert (said["tool_calls"], said["content"].rpartition("</think>")[2].strip()) == (message["tool_calls"], "")
        assert rollout.failures == 0 and len(results) == len(message["tool_calls"])

        whole = render(turns, message, *results, prompt=True)
        appended = [token.id for token in rollout.tokens if token.logprob is None]
        decode = turns.text_tokenizer.backend.decode
        assert decode(appended, skip_special_tokens=False) == whole.text[whole.spans[-1][1] :]
    if name in FAMILIES:
        assert_a_call_that_is_cut_anywhere_raises_nothing_and_runs_nothing_else(turns)


def assert_a_call_that_is_cut_anywhere_raises_nothing_and_runs_nothing_else(turns):
    message = calling(("multiply", {"a": 61, "b": 72}))
    rendered = render(turns, message)
    start, stop = rendered.spans[-1]
    end = next(token for token in turns.text_tokenizer.template.stops if rendered.text[:stop].endswith(token))
    outcomes = set()
    for cut in range(start, stop - len(end) + 1):
        rollout = take_turn(turns, rendered.text[:start], rendered.text[start:cut] + end)
        outcomes.update(result["content"].partition(":")[0] for result in rollout.messages[1:])
    assert outcomes == {"Error", "4392"}


@pytest.mark.parametrize("name", quick_only(["gemma3", "phi4"], among=WITHOUT_TOOLS))
def test_a_template_without_tools_is_refused(name, tmp_path):
    with pytest.raises(UserError, match=r"can't call tools.*chatml"):
        open_turns(name, tmp_path)


PARSED_BY_TRL = ["gptoss", "gemma4_v5", "qwen3", "qwen3_5_think", "glm5_3", "laguna"]


@pytest.mark.parametrize(
    ("name", "response_template"),
    [(name, False) for name in [*PARSED_BY_TRL, "mistral_large_4", "inkling", "muse_spark"]]
    + [(name, True) for name in PARSED_BY_TRL],
)
def test_rewards_tell_the_reasoning_from_the_answer(name, response_template, tmp_path):
    turns = open_turns(name, tmp_path, response_template)
    assert turns.has_parser == response_template
    rendered = render(turns, assistant("Paris", reasoning_content="Or Rome", thinking="Or Rome"))
    start, stop = rendered.spans[-1]
    context, text = rendered.text[:start], rendered.text[start:stop]
    whole = take_turn(turns, context, text).messages
    unfinished = take_turn(turns, context, text.partition("Rome")[0] + "Rome").messages
    assert [earns("exact_match", each, answer=["Paris", "Or Rome"]) for each in (whole, unfinished)] == [1, 0]
    assert earns("format", whole, r"<think>\s*Or Rome\s*</think>\s*Paris")
    if "think>" not in text:
        assert (whole[0]["content"], whole[0]["reasoning_content"]) == ("Paris", "Or Rome")

    # A call within the reasoning is only a thought.
    rendered = render(turns, calling(("multiply", {"a": 6, "b": 7})))
    call = rendered.text[slice(*rendered.spans[-1])].rpartition("</think>")[2]
    for token in [*turns.text_tokenizer.template.stops, "<|end_message|>"]:
        call = call.replace(token, "")
    if not response_template:
        assert take_turn(turns, context, text.replace("Or Rome", call)).calls == 0


@pytest.mark.parametrize("response_template", [False, True])
def test_a_call_as_gpt_oss_really_writes_it(response_template, tmp_path):
    turns = open_turns("gptoss", tmp_path, response_template)
    text = (
        "<|channel|>analysis<|message|>Multiply.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.multiply <|constrain|>json<|message|>{"a":6,"b":7}<|call|>'
    )
    said, result = take_turn(turns, render(turns, prompt=True).text, text).messages
    assert (said["content"], said["reasoning_content"], result["content"]) == ("", "Multiply.", "42")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gptoss", "gemma4", "llama3_1", "lfm2_2_5_v3"])
def test_the_tokenizers_own_parser_reads_the_same_calls(name, tmp_path):
    turns = open_turns(name, tmp_path, response_template=True)
    message = calling(("note", {"text": "75001", "count": 3, "is_on": True}))
    assert replay(turns, message).messages[0]["tool_calls"] == message["tool_calls"]


def test_a_syntax_of_its_own_needs_the_tokenizers_parser_and_a_stale_parser_is_not_used():
    def turns_with(template, response_template):
        tokenizer = AutoTokenizer.from_pretrained(SAMPLE)
        tokenizer.chat_template, tokenizer.response_template = template, response_template
        text_tokenizer = TextTokenizer(tokenizer, DataConfig(["none"]))
        text_tokenizer.enable_chats()
        tools = Tools(RLOptions(rewards=["exact_match"], tools=[function("multiply")]))
        return Turns(text_tokenizer, {tokenizer.convert_tokens_to_ids("<|im_end|>")}, tools, 4)

    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}RUN {{ c.function.name }} ON {{ c.function.arguments | tojson }} NOW"
        "{% endfor %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    calls = {"open_pattern": r"RUN (?P<name>\w+) ON ", "close": " NOW", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>", "content": "text"}}
    parser = {"defaults": {"role": "assistant"}, "start_anchor": "<|im_start|>assistant\n", "fields": fields}
    message = calling(("multiply", {"a": 6, "b": 7}))

    with pytest.raises(UserError, match=r"response_template.*chatml"):
        turns_with(template, None)
    turns = turns_with(template, parser)
    assert replay(turns, message).messages[1]["content"] == "42"
    broken = take_turn(turns, render(turns, prompt=True).text, "RUN multiply ON {a NOW<|im_end|>")
    assert broken.messages[1]["content"].startswith("Error: the call can't be read")
    stale = turns_with((STOCK / "qwen3.jinja").read_text(), parser)
    assert not stale.has_parser and replay(stale, message).messages[1]["content"] == "42"


@pytest.mark.parametrize("name", quick_only(["gptoss"], among=FAMILIES))
def test_a_rollouts_ids_mask_and_log_probabilities_line_up(name, rl, tmp_path):
    turns = open_turns(name, tmp_path / "tokenizer")
    tokenizer = turns.text_tokenizer.tokenizer
    policy = save_tiny_model(tmp_path / "policy", "qwen3", vocab_size=640, max_position_embeddings=4096)
    prompt = render(turns, prompt=True).text
    message, result = calling(("multiply", {"a": 3, "b": 4})), {"role": "tool", "name": "multiply", "content": "12"}
    asking, answering = render(turns, message, result, prompt=True), render(turns, message, result, assistant("12"))
    call = asking.text[slice(*asking.spans[-1])].rpartition("</think>")[2]
    answer = answering.text[slice(*answering.spans[-1])].rpartition("</think>")[2]
    closing = "</think>" if prompt.rstrip().endswith("<think>") else ""
    texts = [closing + call, asking.text[asking.spans[-1][1] :], closing + answer]
    call, shown, answer = (tokenizer.encode(text, add_special_tokens=False) for text in texts)

    changes = {
        "model.model_path": policy,
        "model.tokenizer_path": tmp_path / "tokenizer",
        "data.train_path": write_jsonl(tmp_path / "rows.jsonl", [{"prompt": [ASKED], "answer": "12"}]),
        "data.max_seq_len": 4096,
        "rl.tools": [function("note"), function("multiply")],
        "rl.rewards": ["exact_match", function("low_ids")],
        "rl.num_generations": 2,
        "rl.max_completion_length": 512,
        "train.global_batch_size": 1,
        "train.checkpoint.save_hf_weights": False,
    }
    train_with(scripted, rl | changes, tmp_path / "run", [call + answer, answer])
    (line,), rollouts, model = metrics(tmp_path / "run"), completions(tmp_path / "run"), load_plain(policy)
    prompt, loss = tokenizer.encode(prompt, add_special_tokens=False), 0
    for rollout, stretches in zip(rollouts, [[(call, 1), (shown, 0), (answer, 1)], [(answer, 1)]], strict=True):
        ids, mask = torch.tensor([(token, learned) for tokens, learned in stretches for token in tokens]).T
        assert (rollout["ids"], rollout["reward_exact_match"]) == (ids.tolist(), 1)
        logits = model(torch.tensor([prompt + ids.tolist()])).logits[0, len(prompt) - 1 : -1]
        loss -= rollout["advantage"] * (logits.log_softmax(-1).gather(1, ids[:, None])[:, 0] * mask).sum()
    count = len(call) + 2 * len(answer)
    (loss / count).backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters()]).item()
    assert (line["grad_norm"], line["target_tokens"]) == (pytest.approx(norm, rel=1e-4), count)
    assert 0 < line["logprob_gap"] < 1e-5 and (line["tool_calls"], line["tool_failures"]) == (0.5, 0)
