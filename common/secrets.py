"""Keeps URLs' passwords and signatures, and the environment's keys, out of all that a run shows, stores or sends."""

import os
import re
from typing import Any

_USER = re.compile(
    r"""(?<=://)(?<!abfs://)(?<!abfss://)(?:  # in Azure's URLs, what comes before the @ is a container
        [^\s/?]*@
        | [^\s/?:\[]*:(?![\s:]|//|\d+\b)[^@\n]{1,256}@(?:[^\s/?]*@)?  # a password with a slash, a space or a ? in it
    )""",
    re.VERBOSE,
)
_URL = re.compile(r"(?:https?)?://\S*", re.IGNORECASE)
_WEB = re.compile("https?://", re.IGNORECASE)
_PUNCTUATION = "'\".,:;)]>"  # of the sentence around a URL
_SECRET_VARIABLE = re.compile(r"(SECRET|PASSWORD|(HF|API|ACCESS|AUTH)_TOKEN|(API|ACCESS)_KEY)$")
_SHORTEST_SECRET = 16  # a shorter one may also be a word in a path


def redact(value: Any) -> Any:
    """Removes the user, the password and the query from every URL in a text, or in lists and dicts of texts."""
    if isinstance(value, str):
        for name in os.environ:
            if _SECRET_VARIABLE.search(name) and len(os.environ[name]) >= _SHORTEST_SECRET:
                value = value.replace(os.environ[name], "***")
        return _URL.sub(_without_query, _USER.sub("", value))
    if isinstance(value, list):
        return [redact(item) for item in value]
    if isinstance(value, tuple):
        return tuple(map(redact, value))
    if isinstance(value, dict):
        return {redact(name): redact(item) for name, item in value.items()}
    return value


def _without_query(url: re.Match[str]) -> str:
    address, _, query = url[0].partition("?")
    if not _WEB.search(address) and "=" not in query:  # in s3://bucket/part-?.parquet it is a wildcard
        return url[0]
    return address + query[len(query.rstrip(_PUNCTUATION)) :]
