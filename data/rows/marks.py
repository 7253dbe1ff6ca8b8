"""Reads the marks by which a row or a message says whether to learn it, and that it holds more than text."""

import re
from collections.abc import Collection
from typing import Any

from isotrain.common.errors import Misread, RowError, brief
from isotrain.data.rows.values import Fields, Watched, as_list, is_blank, maybe_structured, peek, use

VERDICTS = ("label", "kto_tag")  # KTO's files mark a bad answer as false
ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_weights", "loss_scale")
MEDIA = ("image", "images", "video", "videos", "audio", "audios", "rejected_images", "pixel_values")
LIKE_A_MASK = re.compile(r"(?<!attention_)(?<!special_tokens_)mask|^(label_ids|target_ids|shift_labels)$")

_MESSAGE_WEIGHTS = frozenset(
    ("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask", "train", "training", "trainable")
)
_SPAN_MARKS = frozenset(("train_detail", "training_detail", "reasoning_training_detail"))
MESSAGE_MARKS = _MESSAGE_WEIGHTS | _SPAN_MARKS | {"masked"}
PARTLY = 0.5  # stands for the weight of a message whose parts have different ones

_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)(_\w+)?\|?>")
_MEDIA_COLUMN = re.compile("image|img|video|audio", re.IGNORECASE)
_TRUTH = {"true": True, "false": False}
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+|0,\d+|\d,\d\d?)(e[+-]?\d+)?", re.ASCII)  # with a decimal point or comma
# Media in text is a URL, a long run of Base64, or a file's name.
_MEDIA_TEXT = re.compile(
    r"^(data:|\w+://|\S{256})|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg)\b", re.IGNORECASE
)


def message_weight(fields: Fields) -> float | None:
    """Returns the weight of a message or of a part of its content, or None if it has no mark."""
    if MESSAGE_MARKS.isdisjoint(fields):
        return None
    weights = []
    for name in sorted(MESSAGE_MARKS.intersection(fields)):
        value = fields[name]
        if is_blank(value):
            continue
        if name in _SPAN_MARKS:
            weights.append(PARTLY)
            continue
        number = _as_number(value)
        if number is None:
            raise RowError(f"a message's {name} must be 0 or 1, or true or false, not {brief(value)}")
        if name == "masked":  # torchtune's mark, which says the opposite of the others
            number = not number
        weights.append(number)
    if not weights:
        return None
    if 0 in weights:
        return 0
    return next((weight for weight in weights if weight != 1), 1)


def common_weight(weights: Collection[float]) -> float:
    """Returns the weight of a message that is made of parts with these."""
    if len(set(weights)) > 1:
        return PARTLY
    return next(iter(weights))


def has_no_weight(row: Fields, taken: Collection[str]) -> bool:
    """Says whether a row's weight is 0. It refuses any other but 1, since the loss weighs all targets alike.

    Here and below, `taken` are the columns that an encoder has read for its own ends, whatever their names.
    """
    is_zero = False
    for name in ROW_WEIGHTS:
        if name not in row or name in taken:
            continue
        value = maybe_structured(peek(row, name))
        if is_blank(value):
            continue
        weights = {_as_number(item) for item in as_list(value)}
        if None in weights:
            continue  # such as "2 kg", which is about something else
        if weights not in ({0}, {1}):
            raise RowError(
                f"the row's {name} is {brief(value)}, but a row is learned in full or not at all. "
                "Make it 0 or 1, or rename the column. To weigh some rows more, give them a file and data.weights"
            )
        use(row, name)
        is_zero |= weights == {0}
    return is_zero


def is_bad_answer(row: Fields, taken: Collection[str], zero_label: str) -> bool:
    """Says whether a row marks its answer as one not to give. For `zero_label`, see `Decisions`."""
    for name in VERDICTS:
        if name not in row or name in taken:
            continue
        verdict = _as_number(peek(row, name))
        is_verdict = isinstance(verdict, bool) or (name == "kto_tag" and verdict in (0, 1))
        if not is_verdict and verdict == 0 and "prompt" in row and "completion" in row:  # TRL's columns for KTO
            if not zero_label:
                raise Misread(
                    "a label of 0 may mark a bad answer, as for KTO, or be a class. To drop such rows, rename the "
                    "column kto_tag, or make it true and false. To learn them, give it any other name"
                )
            is_verdict = zero_label == "bad"
        if is_verdict:
            use(row, name)
            if not verdict:
                return True
    return False


def refuse_unused_masks(fields: Fields, unused: list[str]) -> None:
    """Refuses a row or a message with numbers under a name that looks like a mask's."""
    for name in filter(LIKE_A_MASK.search, unused):
        if all(isinstance(item, int | float) for item in as_list(maybe_structured(peek(fields, name)))):
            raise Misread(
                f"{brief(name)} seems to say what is learned, and wouldn't be read. Beside input_ids, name it labels "
                "or loss_mask. In a chat, give each message a weight of 0 or 1. If it means something else, rename it"
            )


def refuse_row_media(row: Watched, texts: list[str]) -> None:
    """Also refuses a row whose text has a place for an image, if a column of any name may hold that."""
    refuse_media(row, "the row", row.used)
    unread = row.container.unread_columns if row.container else ()
    for name in filter(_MEDIA_COLUMN.search, [*row.unused(), *unread]):
        for match in filter(None, map(_PLACEHOLDER.search, texts)):
            raise RowError(f"the text has {match[0]} and the row has {brief(name)}, but isotrain trains on text only")


def refuse_media(fields: Fields, what: str, taken: Collection[str] = ()) -> None:
    """Refuses a row, a message or a part that has images, video or audio."""
    for name in MEDIA:
        if name not in fields or name in taken:
            continue
        value = maybe_structured(peek(fields, name))
        if isinstance(value, str) and not _MEDIA_TEXT.search(value):
            continue  # it is other text, such as the name of a container's image
        if any(item and not is_blank(item) for item in as_list(value)):
            raise RowError(f"{what} has {name}, and isotrain trains on text only. Remove it if the text stands alone")


def _as_number(value: Any) -> float | None:
    """Returns a number, or true or false, also from the text of a CSV cell. Anything else gives None."""
    if isinstance(value, int | float):
        return value
    if not isinstance(value, str):
        return None
    text = value.strip().lower()
    if text in _TRUTH:
        return _TRUTH[text]
    if _NUMBER.fullmatch(text):
        return float(text.replace(",", "."))
    return None
