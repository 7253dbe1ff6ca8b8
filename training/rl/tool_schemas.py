"""Describes a tool to the model as a JSON schema, and checks the arguments of a call against that schema."""

import functools
import inspect
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from isotrain.common.errors import UserError, brief, reason
from isotrain.common.options.named_code import Function
from isotrain.training.rl.rollout import Call

Schema = dict[str, Any]

_PYTHON_TYPES = {
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}


def tool_schema(entry: str, name: str, function: Function, key: str = "rl.tools") -> Schema:
    """Returns the schema that transformers makes of the function's type hints and docstring, under this name."""
    # A stand-in takes the new name and docstring, so that the user's own function stays as it is.
    stand_in = functools.wraps(function)(lambda: None)
    stand_in.__name__ = name
    stand_in.__doc__ = _complete_docstring(name, function)
    try:
        return get_json_schema(stand_in)
    except Exception as error:
        remedy = "Give each argument a type, and a line under Args: in the docstring."
        if key == "rl.environment":
            remedy += " If the method is no tool, start its name with an underscore."
        raise UserError(f"{key}: {entry}: {reason(error)}. {remedy}") from None


def _complete_docstring(name: str, function: Function) -> str:
    """transformers wants a description of the tool and of each argument. Where there is none, the name serves."""
    docstring = inspect.getdoc(function) or name
    if "Args:" in docstring:
        return docstring
    args_section = "Args:"
    for argument in inspect.signature(function).parameters:
        args_section += f"\n    {argument}: {argument}"
    summary, returns_heading, returns_text = docstring.partition("Returns:")
    return f"{summary}\n\n{args_section}\n\n{returns_heading}{returns_text}"


def find_argument_fault(call: Call, schema: Schema) -> str | None:
    """Returns what is wrong with the call's arguments, in words for the model, or None if they fit the schema.

    Types are checked, since Python would gladly multiply a string by a billion.
    """
    parameters = schema["function"]["parameters"]["properties"]
    for name, value in call.arguments.items():
        if name not in parameters:
            return f"{call.name} has no argument {brief(name)}"
        if not fits(value, parameters[name]):
            return f"{name} must be {_describe(parameters[name])}"
    return None


def fits(value: Any, schema: Schema) -> bool:
    """Checks a value against the part of JSON Schema that transformers writes for type hints."""
    if value is None and schema.get("nullable"):
        return True
    if "anyOf" in schema:
        return any(fits(value, option) for option in schema["anyOf"])
    json_type = schema.get("type")
    if isinstance(json_type, list):  # each entry is a type's name, or a schema itself
        return any(fits(value, each if isinstance(each, dict) else schema | {"type": each}) for each in json_type)
    # The exact type is compared, since to `isinstance` True is an integer.
    if json_type in _PYTHON_TYPES and type(value) not in _PYTHON_TYPES[json_type]:
        return False
    if "enum" in schema and value not in schema["enum"]:
        return False
    if json_type == "array":
        item_schema = schema.get("items", {})
        return all(fits(item, item_schema) for item in value)
    return True


def _describe(schema: Schema) -> str:
    if "enum" in schema:
        return f"one of {schema['enum']}"
    json_type = schema.get("type") or schema.get("anyOf")
    description = f"of type {json_type}"
    if "items" in schema:
        description += f", with items {_describe(schema['items'])}"
    return description
