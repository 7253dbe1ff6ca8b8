"""Finds the columns and message keys that training makes no use of, so that they can be named."""

from collections.abc import Iterable
from contextlib import suppress

from isotrain.configs.errors import RowError, printable
from isotrain.data.rows.columns import holds_messages
from isotrain.data.rows.messages import to_message
from isotrain.data.rows.spellings import spelled_out
from isotrain.data.rows.values import Watched

_MOST_NAMES = 12
_MOST_CHARACTERS = 40  # of a name


def unused_message_keys(row: Watched) -> list[str]:
    """Returns the keys that aren't read from the messages in those columns of a row that were used."""
    keys = []
    for column in sorted(row.used.intersection(row)):
        if not holds_messages(row, column):
            continue
        with suppress(RowError):  # it holds something else, such as tools
            for raw in spelled_out(row[column], column):
                message = Watched(raw)
                to_message(message)
                keys += message.unused()
    return keys


def describe_unused(columns: Iterable[str], message_keys: Iterable[str], columns_phrase: str) -> list[str]:
    """Returns a phrase that names the unused columns, and one that names the message keys, if there are any."""
    phrases = []
    for what, repeated in ((columns_phrase, columns), ("message keys not used", message_keys)):
        names = [printable(name[:_MOST_CHARACTERS]).replace("\n", " ") for name in dict.fromkeys(repeated) if name]
        listed = ", ".join(names[:_MOST_NAMES])
        if len(names) > _MOST_NAMES:
            listed += f" and {len(names) - _MOST_NAMES} more"
        if names:
            phrases.append(f"{what}: {listed}")
    return phrases
