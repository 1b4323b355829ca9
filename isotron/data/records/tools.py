"""Converts tools and tool calls from other trainers' formats to OpenAI's, which chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from isotron.data.records.limits import TOO_DEEP
from isotron.data.records.literals import LimitError, parse_literal
from isotron.data.records.loss_marks import take_switch
from isotron.data.records.record import BadRecordError, Number, as_json, as_text, require_few, within_limits


def read_tools(value: Any, what: str) -> list[dict[str, Any]]:
    try:
        return [_tool(each, what) for each in _objects(_from_python(value, what), what)]
    except BadRecordError as error:
        raise BadRecordError(f"{error} To train without it, name it in model.data.ignored_fields.") from error


def read_calls(value: Any, what: str) -> list[dict[str, Any]]:
    return [_call(each, what) for each in _objects(value, what)]


def _from_python(value: Any, what: str) -> Any:
    """Parse text that is a Python list and not JSON, which is how pandas writes tools into a table."""
    if isinstance(value, str):
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            try:
                return parse_literal(value, Number)
            except LimitError as error:
                raise BadRecordError(f"{what} {error}") from error
            except ValueError:  # The JSON parser reports the error later.
                pass
    return value


def _tool(given: dict[str, Any], what: str) -> dict[str, Any]:
    tool = given if "function" in given else {"type": "function", "function": _without(given, "type")}
    function = _function(tool, what)
    if "input_schema" in function:  # Anthropic's name.
        function["parameters"] = function.pop("input_schema")
    if isinstance(function.get("parameters"), str):
        function["parameters"] = _decoded(function["parameters"], f"a schema in {what}")
    return {**tool, "function": function}


def _call(given: dict[str, Any], what: str) -> dict[str, Any]:
    if take_switch(given, f"a call in {what}") is False:
        raise BadRecordError(f"a call in {what} is marked as not to be trained on. Mark its whole turn.")
    call = given
    if "function" not in given:
        call = {key: given[key] for key in ("id",) if key in given} | {"function": _without(given, "id", "type")}
    function = _function(call, what)
    name = next((name for name in ("arguments", "parameters", "input") if name in function), "arguments")
    arguments = function.get(name)
    if isinstance(arguments, str) and arguments.strip():  # As in OpenAI's files.
        arguments = _decoded(arguments, f"the arguments of a call in {what}")
    elif arguments is None or isinstance(arguments, str):
        arguments = {}
    if not isinstance(arguments, dict):
        raise BadRecordError(f"the arguments of a call in {what} should be a JSON object.")
    if unknown := sorted(function.keys() - {"name", "content_type", name}):
        raise BadRecordError(f"a call in {what} has the key {unknown[0]!r}, but should have a name and arguments.")
    function = {("arguments" if key == name else key): value for key, value in function.items()}
    return {**call, "type": call.get("type") or "function", "function": function | {"arguments": arguments}}


def _function(entry: Mapping[str, Any], what: str) -> dict[str, Any]:
    function = entry["function"]
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRecordError(f"each function in {what} needs a name.")
    return function | {"name": as_text(function["name"], f"a function's name in {what}")}


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Read one object or a list of them. Files often store them as JSON text, because Arrow needs one schema."""
    value = as_json(value, what)
    if isinstance(value, str):
        value = _decoded(value, what) if value.strip() else None
    items = [] if value is None else value if isinstance(value, list) else [value]
    require_few(len(items), "tools or calls", what=what)
    items = [_decoded(each, what) if isinstance(each, str) else each for each in items]
    if not all(isinstance(each, dict) for each in items):
        raise BadRecordError(f"{what} should be a list of JSON objects.")
    return items


def _decoded(text: str, what: str) -> Any:
    try:
        return as_json(within_limits(json.loads(text), f"the JSON in {what}"), what)
    except RecursionError as error:
        raise BadRecordError(f"the JSON in {what} {TOO_DEEP}") from error
    except ValueError as error:
        raise BadRecordError(f"cannot read {what} as JSON: {error}.") from error


def _without(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in names}
