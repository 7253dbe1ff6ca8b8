"""Reads the marks by which a row or a message says whether to learn it, and that it holds more than text.

A column that an encoder has read for its own ends is no mark, whatever its name.
"""

import re
from collections.abc import Collection
from typing import Any

from isotrain.common.errors import Misread, RowError, brief
from isotrain.data.files.container import Row
from isotrain.data.rows import formats
from isotrain.data.rows.formats import Chat, Document, Watched, as_list, is_blank, maybe_structured, peek

_SPAN_MARKS = {"train_detail", "training_detail", "reasoning_training_detail"}
MESSAGE_MARKS = _SPAN_MARKS | {
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "masked"),
}
PARTLY = 0.5  # stands for the weight of a message whose parts have different ones

_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)(_\w+)?\|?>")
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+|0,\d+|\d,\d\d?)(e[+-]?\d+)?", re.ASCII)  # with a decimal point or comma
# Media in text is a URL, a long run of Base64, or a file's name.
_MEDIA_TEXT = re.compile(
    r"^(data:|\w+://|\S{256})|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg)\b", re.IGNORECASE
)


def reason_to_drop(row: Watched, texts: list[Document | Chat], zero_label: str) -> str | None:
    """Returns the one of `EVENTS` for which a row's marks drop it from SFT. For `zero_label`, see `Decisions`."""
    refuse_row_media(row, texts)
    refuse_masks(row, row.unused())
    if _is_bad_answer(row, zero_label):
        return "bad_answer"
    return "no_weight" if has_no_weight(row) else None


def has_no_weight(row: Watched) -> bool:
    """Says whether a row's weight is 0. It refuses any other but 1, since the loss weighs all targets alike."""
    is_zero = False
    for name in _unused(row, formats.ROW_WEIGHTS):
        value = maybe_structured(peek(row, name))
        weights = {_as_number(item) for item in as_list(value)}
        if not weights or None in weights:
            continue  # such as "2 kg", which is about something else
        if weights not in ({0}, {1}):
            raise RowError(f"the row's {name} is {brief(value)}, but a row is learned in full (1) or not at all (0)")
        row.used.add(name)
        is_zero |= weights == {0}
    return is_zero


def _is_bad_answer(row: Watched, zero_label: str) -> bool:
    for name in _unused(row, formats.VERDICTS):
        verdict = _as_number(peek(row, name))
        is_verdict = isinstance(verdict, bool) or (name == "kto_tag" and verdict in (0, 1))
        if not is_verdict and verdict == 0 and "prompt" in row and "completion" in row:  # TRL's columns for KTO
            if not zero_label:
                raise Misread(
                    "a label of 0 may mark a bad answer, as for KTO, or be a class. To drop such rows, rename the "
                    "column kto_tag. To learn them, give it any other name"
                )
            is_verdict = zero_label == "bad"
        if is_verdict:
            row.used.add(name)
            if not verdict:
                return True
    return False


def message_weight(fields: Row) -> float | None:
    """Returns the weight of a message or of a part of its content, or None if it has no mark."""
    weights = []
    for name in sorted(MESSAGE_MARKS.intersection(fields)):
        if is_blank(fields[name]):
            continue
        number = PARTLY if name in _SPAN_MARKS else _as_number(fields[name])
        if number is None:
            raise RowError(f"a message's {name} must be 0 or 1, or true or false, not {brief(fields[name])}")
        weights.append(not number if name == "masked" else number)  # torchtune's mark says the opposite of the others
    if not weights:
        return None
    return 0 if 0 in weights else next((weight for weight in weights if weight != 1), 1)


def refuse_masks(fields: Row, names: Collection[str]) -> None:
    """Refuses a row or a message that has numbers under one of the names, if that looks like a mask's."""
    for name in filter(formats.LIKE_A_MASK.search, names):
        if all(isinstance(item, int | float) for item in as_list(maybe_structured(peek(fields, name)))):
            raise Misread(
                f"{brief(name)} seems to say what is learned, and wouldn't be read. Beside input_ids, name it labels "
                "or loss_mask. In a chat, give each message a weight of 0 or 1. If it means something else, rename it"
            )


def refuse_row_media(row: Watched, texts: list[Document | Chat]) -> None:
    """Also refuses a row whose text has a place for an image, if a column of any name may hold that."""
    refuse_media(row, "the row", row.used)
    for name in filter(formats.LIKE_MEDIA.search, [*row.unused(), *row.unread_columns]):
        for text in texts:
            parts = [text.prompt or ""] if isinstance(text, Document) else [each["content"] for each in text.messages]
            if match := _PLACEHOLDER.search("\n".join(parts)):
                raise RowError(f"the text has {match[0]} and the row has {brief(name)}. isotrain trains on text only")


def refuse_media(fields: Row, what: str, used: Collection[str] = ()) -> None:
    """Refuses a row, a message or a part that has images, video or audio."""
    for name in formats.MEDIA:
        if name not in fields or name in used:
            continue
        value = maybe_structured(peek(fields, name))
        if isinstance(value, str) and not _MEDIA_TEXT.search(value):
            continue  # it is other text, such as the name of a container's image
        if any(item and not is_blank(item) for item in as_list(value)):
            raise RowError(f"{what} has {name}, and isotrain trains on text only")


def _unused(row: Watched, names: Collection[str]) -> list[str]:
    return [name for name in names if name in row and name not in row.used and not is_blank(peek(row, name))]


def _as_number(value: Any) -> float | None:
    """Returns a number, or true or false, also from the text of a CSV cell. Anything else gives None."""
    if not isinstance(value, str):
        return value if isinstance(value, int | float) else None
    text = value.strip().lower()
    if text in ("true", "false"):
        return text == "true"
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
