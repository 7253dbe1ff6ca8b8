"""Keeps a URL's password and signature out of everything that a run shows, stores or sends."""

import re
from typing import Any

_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*[^\s'\".,:;)]")


def redact(value: Any) -> Any:
    """Removes the user, the password and the query from every URL in a text, or in a list or dict of texts."""
    if isinstance(value, str):
        return _QUERY.sub(r"\1", _PASSWORD.sub("", value))
    if isinstance(value, list):
        return [redact(item) for item in value]
    if isinstance(value, dict):
        return {name: redact(item) for name, item in value.items()}
    return value
