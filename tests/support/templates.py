"""The stock chat templates that TRL ships, each on the sample tokenizer with the markers that it writes as tokens."""

import importlib.util
import re
from pathlib import Path

from transformers import AutoTokenizer

from support import SAMPLE

STOCK = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TULU = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{{ eos_token if m.role == 'assistant' }}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
_MARKER = re.compile(
    r"<\|[^<>\s]+?\|?>|<[^<>\s]+?\|>|<\uff5c[^<>]+?\uff5c>|\[/?[A-Z_]{3,}\]|</?s>|<(?:start|end)_of_\w+>|</?assistant>"
)


def save_stock_tokenizer(folder, name):
    tokenizer = AutoTokenizer.from_pretrained(SAMPLE)
    tokenizer.chat_template = (STOCK / f"{name}.jinja").read_text("utf-8")
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(list(dict.fromkeys(_MARKER.findall(tokenizer.chat_template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    return tokenizer


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*ports, text=""):
    calls = [{"type": "function", "function": {"name": "tide", "arguments": {"port": port}}} for port in ports]
    return assistant(text, tool_calls=calls)


def result(text):
    return {"role": "tool", "content": text}


_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A"}}, "required": ["port"]}
TIDE = {"type": "function", "function": {"name": "tide", "description": "Gives high water", "parameters": _PARAMETERS}}
