"""A tool's schema goes into the prompt, so these tests compare schemas as JSON text, which shows the order of keys."""

import json
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from isotrain.training.rl.rollout import Call
from isotrain.training.rl.tool_schemas import find_argument_fault, tool_schema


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
    assert json.dumps(tool_schema("tools.py:search", "search", search)) == json.dumps(get_json_schema(search))


def test_names_stand_in_for_missing_descriptions_and_the_function_stays_as_it_is():
    def bare(text: str):
        pass

    def described(text: str):
        """echo

        Args:
            text: text
        """

    described.__name__ = "echo"
    assert json.dumps(tool_schema("tools.py:echo", "echo", bare)) == json.dumps(get_json_schema(described))
    assert (bare.__name__, bare.__doc__) == ("bare", None)


def test_the_description_of_the_result_is_kept_when_the_arguments_have_none():
    def count(text: str) -> int:
        """Count words.

        Returns:
            How many there are.
        """

    schema = tool_schema("tools.py:count", "count", count)["function"]
    assert schema["description"] == "Count words."
    assert schema["return"] == {"type": "integer", "description": "How many there are."}


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ({"query": "a", "limit": None, "order": "new", "tags": ["b"]}, None),
        ({"query": None}, "query must be of type string"),
        ({"limit": True}, "limit must be of type integer"),
        ({"limit": "3"}, "limit must be of type integer"),
        ({"order": "old"}, "order must be one of ['new', 'best']"),
        ({"tags": ["b", 1]}, "tags must be of type array, with items of type string"),
        ({"page": 2}, "search has no argument 'page'"),
    ],
)
def test_arguments_must_have_exactly_the_hinted_types(arguments, fault):
    schema = tool_schema("tools.py:search", "search", search)
    assert find_argument_fault(Call("search", arguments), schema) == fault
