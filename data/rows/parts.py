"""Reads content that is a list of typed parts."""

from dataclasses import dataclass, field
from typing import Any

from isotrain.configs.errors import RowError, brief
from isotrain.data.rows.functions import to_calls
from isotrain.data.rows.marks import message_weight, refuse_media
from isotrain.data.rows.values import Fields, first_present

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("reasoning", "thinking", "reasoning_text", "summary_text")
_MEDIA = ("image", "image_url", "input_image", "input_audio", "input_file", "audio_url", "video_url")


@dataclass
class Body:
    """A body is what a message says."""

    text: str = ""
    reasoning: str = ""
    calls: list[Fields] = field(default_factory=list)
    weights: list[float | None] = field(default_factory=list)  # of each part


def are_parts(items: list[Any]) -> bool:
    """Says whether a tool's result is a list of parts. It may be any JSON, so a list there need not be."""
    return all(isinstance(item, dict) and item.get("type") in (*_TEXT, *_MEDIA) for item in items)


def read_parts(parts: list[Any]) -> Body:
    body = Body()
    for part in parts:
        if isinstance(part, str):
            part = {"text": part}
        kind = type(part).__name__
        if isinstance(part, dict):
            kind = part.get("type", "text")
        if kind not in (*_TEXT, *_REASONING, "tool_call"):
            raise RowError(f"a message has a content part of type {brief(kind)}. isotrain trains on text only")
        refuse_media(part, "a content part")
        body.weights.append(message_weight(part))

        value = first_present(part, "text", "value", kind, "content")
        if kind == "tool_call":
            body.calls += to_calls(value or part)
        elif not isinstance(value, str):
            raise RowError(f"a content part holds no text: {brief(part)}")
        elif kind in _REASONING:
            body.reasoning += value
        else:
            body.text += value
    return body
