"""Every stock template on six conversations, judged by plain `apply_chat_template` and by TRL's own masks."""

import itertools
import json
import re
from collections import Counter

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from isotrain.common.errors import UserError
from support import quick_only, write_jsonl
from support.data import corpus_of
from support.templates import STOCK, TIDE, assistant, calling, result, save_stock_tokenizer, user

ASKED = user("Is the ferry on?")
CONVERSATIONS = {
    "system": [{"role": "system", "content": "Speak as a purser."}, ASKED, assistant("It sails.")],
    "two exchanges": [ASKED, assistant("It sails."), user("And tonight?"), assistant("Not after dusk.")],
    "reasoning": [ASKED, assistant("It sails.", reasoning_content="The wind is low.")],
    "ending in a call": [ASKED, calling("Oban")],
    "call, result and answer": [ASKED, calling("Oban"), result("At noon"), assistant("It sails.")],
    "parallel calls": [ASKED, calling("Oban", "Wick"), result("At noon"), result("At dawn"), assistant("It sails.")],
}
# By the start of a template's name. The longest start counts.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma": ["<end_of_turn>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "glm": ["<|user|>", "<|observation|>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": ["<|endoftext|>"],  # the tokenizer's EOS
    "muse": ["<|eot|>"],
    "olmo": ["<|im_end|>", "<|endoftext|>"],
    **dict.fromkeys(["gemma4", "diffusion_gemma"], ("<turn|>", "<|tool_response>")),
    **dict.fromkeys(["gemma4_v2", "gemma4_v6"], ("<turn|>",)),
    **dict.fromkeys(["idefics", "smolvlm"], ("<end_of_utterance>",)),
    **dict.fromkeys(["lfm", "nemotron", "phi4", "qwen", "smollm"], ("<|im_end|>",)),
    **dict.fromkeys(["phi3", "phi4_mini"], ("<|end|>",)),
}
# A generation prompt may hold these, or leave them to the model, and often a template's option decides which.
THINKING_TAGS = re.compile(r"</?think>|<\|channel>thought|<channel\|>|\s")
# Each twin is checked beside its original. One is also read itself, for its generation markers.
NAMES = [*sorted(path.stem for path in STOCK.glob("*.jinja") if not path.stem.endswith("_training")), "qwen3_training"]
QUICK = ["cohere2", "gemma4", "glm4moe", "gptoss", "llama3_1_v2", "mistral_large_4", "olmo3_instruct", "qwen3_5_think"]


def texts_of(message):
    ports = [call["function"]["arguments"]["port"] for call in message.get("tool_calls", [])]
    return [text for text in [message.get("reasoning_content"), message["content"], *ports] if text]


def tools_of(messages):
    return [TIDE] if any("tool_calls" in message for message in messages) else None


def spellings(messages):
    """Yields the messages in each form that some template wants."""
    for has_ids, has_parts, has_text_arguments in itertools.product([False, True], repeat=3):
        spelled, result_count = json.loads(json.dumps(messages)), 0
        for message in spelled:
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
            if has_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if has_ids and message["role"] == "tool":
                message |= {"name": "tide", "tool_call_id": f"call{result_count:05}"}
                result_count += 1
            for number, call in enumerate(message.get("tool_calls", [])):
                if has_ids:
                    call["id"] = f"call{number:05}"
                if has_text_arguments:
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        yield spelled


def complete_renderings(tokenizer, messages):
    """Returns each text that has all of the conversation, with the spelling that gives it."""
    tools = tools_of(messages)
    wanted = [text for message in messages for text in texts_of(message)] + ["Gives high water"] * bool(tools)
    renderings = {}
    for spelled in spellings(messages):
        try:
            text = tokenizer.apply_chat_template(spelled, tools=tools, tokenize=False)
        except Exception:
            continue
        if all(part in text for part in wanted) and "{'type': 'text'" not in text:
            renderings.setdefault(text, spelled)
    return renderings


def stretches(sample, tokenizer):
    """Returns each stretch of targets as its start and stop in the decoded text."""
    spans, position = [], 0
    for is_learned, group in itertools.groupby(zip(sample.ids, sample.labels, strict=True), lambda x: x[1] != -100):
        length = len(tokenizer.decode([token for token, _ in group]))
        if is_learned:
            spans.append((position, position + length))
        position += length
    return spans


def check_turns(text, spans, messages, spelled, tokenizer, stops):
    numbers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    all_texts = [part for message in messages for part in texts_of(message)]
    for number, (start, stop) in zip(numbers, spans, strict=True):
        turn = text[start:stop]
        assert [part for part in all_texts if part in turn] == texts_of(messages[number])
        prompt = tokenizer.apply_chat_template(
            spelled[:number], tools=tools_of(messages), tokenize=False, add_generation_prompt=True
        )
        assert THINKING_TAGS.sub("", text[:start]) == THINKING_TAGS.sub("", prompt)
        found = [match.end() for match in re.finditer("|".join(map(re.escape, stops)), turn)]
        is_old_gptoss_turn = number != numbers[-1] and turn.endswith("<|end|>") and not found
        assert found == [len(turn)] or is_old_gptoss_turn


def check_against_twin(name, text, spans, spelled):
    """Returns whether TRL has a twin with generation markers that renders the same text."""
    twin = STOCK / f"{name}_training.jinja"
    if not twin.exists():
        return False
    tokens = {"bos_token": "<bos>", "eos_token": "<|endoftext|>"}
    try:
        (twin_text,), (twin_spans,) = render_jinja_template(
            [spelled], tools_of(spelled), None, twin.read_text("utf-8"), return_assistant_tokens_mask=True, **tokens
        )
    except Exception:
        return False
    if twin_text != text:
        return False

    ours, theirs = ("".join(text[start:stop] for start, stop in each) for each in (spans, twin_spans))
    if name.startswith("phi"):  # TRL learns an EOS after the end of the last turn, where generation has stopped
        theirs = theirs.removesuffix("<|endoftext|>")
    if name == "diffusion_gemma":  # the prompt after a result lacks this, so the model has to write it
        ours = ours.replace("<|turn>model", "")
    if name in ("laguna", "laguna_v2", "qwen3_5_nothink"):  # TRL learns no reasoning, since it is off by default
        ours = ours.replace("The wind is low.", "")
    assert THINKING_TAGS.sub("", ours) == THINKING_TAGS.sub("", theirs)
    return True


@pytest.mark.parametrize("name", quick_only(QUICK, NAMES))
def test_all_that_the_assistant_wrote_is_learned_and_nothing_else(name, tmp_path, record_property):
    tokenizer = save_stock_tokenizer(tmp_path, name)
    rows = [{"messages": messages, "tools": tools_of(messages)} for messages in CONVERSATIONS.values()]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    _, corpus = corpus_of(path, model__tokenizer_path=tmp_path, data__max_seq_len=10**5)
    stops = STOPS[max((start for start in STOPS if name.startswith(start)), key=len)]
    assert corpus.tokenizer.convert_ids_to_tokens(corpus.stop_ids) == list(stops)

    outcomes = Counter()
    for record, (title, messages) in zip(corpus.sources[0].records(), CONVERSATIONS.items(), strict=True):
        renderings = complete_renderings(tokenizer, messages)
        if not renderings:
            with pytest.raises(UserError, match=r"the chat template (leaves out|fails)"):
                corpus.encode([record], Counter())
            outcomes["refused"] += 1
            continue
        ((sample,),) = corpus.encode([record], Counter())
        text, spans = corpus.tokenizer.decode(sample.ids), stretches(sample, corpus.tokenizer)
        rendered = text
        if name.startswith("glm") and text not in renderings:  # it leaves the last turn's end to the next speaker
            rendered = text.removesuffix(stops["tool_calls" in messages[-1]])
        assert rendered in renderings, title
        check_turns(text, spans, messages, renderings[rendered], tokenizer, stops)
        outcomes.update(right=1, as_twin=check_against_twin(name, text, spans, renderings[rendered]))
    assert outcomes["right"] > 0
    record_property("outcomes", dict(outcomes))
