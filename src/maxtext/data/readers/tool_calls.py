"""Brings a record's tools and its calls of them into transformers' form, without what a table has added to them."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import date, datetime, time
from typing import Any

from maxtext.data.readers.values import BadValue, Struct, as_list, as_structs, decoded, is_empty
from maxtext.errors import brief

# A message's field for templates that take arguments as text: the record's own JSON, by what json.dumps writes for it.
SPELLINGS = "spellings_of_arguments"
# As OpenAI's reference and transformers' get_json_schema write them.
USUAL_ORDER = ("type", "function", "name", "description", "parameters", "properties", "required")


def of_message(value: Any) -> dict[str, Any]:
    """Returns a message's fields for its calls, if it has any. Each `function.arguments` is an object."""
    spellings: dict[str, str] = {}
    try:
        calls = [_call(call, spellings) for call in as_list(decoded(value) or [])]
    except ValueError as error:
        raise BadValue(f"has tool calls that are not a list of objects, but {brief(value, 60)}") from error
    return {key: found for key, found in (("tool_calls", calls), (SPELLINGS, spellings)) if found}


def _call(value: Any, spellings: dict[str, str]) -> Any:
    if isinstance(value, str) and not value.lstrip().startswith("{"):  # It is written out, for a template of its own.
        return value
    if not isinstance(given := decoded(value), Mapping):
        raise ValueError("not an object")
    call = {key: value for key, value in given.items() if value is not None}
    if call.get("type") == "custom":
        raise BadValue("has a call of a custom tool, and chat templates write only functions. Make it a function's")
    function = decoded(call.get("function", call))
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise BadValue(f"has a tool call without a function's name: {brief(call, 60)}")
    arguments = function.get("arguments", function.get("parameters"))
    try:
        parsed = {} if is_empty(arguments) else decoded(arguments)
    except ValueError:
        parsed = None
    if not isinstance(parsed, Mapping):
        raise BadValue(f"has a call of {brief(name, 40)} whose arguments are no JSON object: {brief(arguments, 60)}")
    if arguments and isinstance(arguments, str) and arguments != (usual := json.dumps(parsed, ensure_ascii=False)):
        spellings[usual] = arguments
    others = {key: call[key] for key in call if key not in ("type", "function", "name", "arguments", "parameters")}
    return others | {"type": "function", "function": {"name": name, "arguments": parsed}}


def tools(value: Any, wrap: bool) -> list[Any]:
    """Returns the declarations. With `wrap`, one that is a bare function is made a tool."""
    try:
        listed = [] if is_empty(value) else [decoded(tool) for tool in as_list(decoded(value) or [])]
        if not all(isinstance(tool, Mapping) for tool in listed):
            raise ValueError("not objects")
        for function in map(_function, listed):
            if isinstance(schema := function.get("parameters"), str):
                function["parameters"] = decoded(schema or "null")
    except ValueError as error:
        raise BadValue(f"has tools that are not a list of objects, but {brief(value, 60)}") from error
    return [{"type": "function", "function": x} if wrap and not x.get("function") else x for x in listed]


def without_filling(messages: list[dict[str, Any]], declared: list[Any]) -> list[Any]:
    """Restores the arguments of the messages' calls in place, and returns the restored tools."""
    schemas = {str(x.get("name")): _object(x.get("parameters")) for x in map(_function, declared)}
    # No schema has a null for a parameter, so JSON that does was written from a table.
    filled = any(None in _object(schema.get("properties")).values() for schema in schemas.values())
    made = (call for message in messages for call in message.get("tool_calls", ()))
    for function in (call["function"] for call in made if isinstance(call, Mapping)):
        arguments, schema = function["arguments"], schemas.get(function["name"], {})
        required, properties = _required(schema), _object(schema.get("properties"))
        if filled and schema and not isinstance(arguments, Struct):  # It has the parameters of other tools too.
            known = {name for name, each in properties.items() if each is not None}
            arguments = {key: value for key, value in arguments.items() if value is not None or key in known}
        first = required if filled or isinstance(properties, Struct) else list(properties)
        found = restored(arguments, first, nullable=required)
        was_sorted = isinstance(arguments, Struct) and any(map(_was_sorted, declared))
        function["arguments"] = {key: found[key] for key in _led_by(first, list(found))} if was_sorted else found
    return [_restored_tool(as_structs(tool) if filled else tool) for tool in declared]


def restored(value: Any, first: Sequence[str] = (), nullable: Collection[str] = ()) -> Any:
    """Returns a value without a table's nulls and dates. The keys `first` lead if other rows decided their order."""
    if isinstance(value, list):
        return [restored(item) for item in value]
    if isinstance(value, date):  # Arrow reads JSON's "2025-01-31" as a time.
        if isinstance(value, datetime) and (value.tzinfo or value.time() != time()):
            raise BadValue(f"has the time {value}, whose spelling the table has lost. Store that field as JSON text")
        return value.isoformat()[:10]
    if not isinstance(value, Mapping):
        return value
    keys = list(value)
    if isinstance(value, Struct):
        keys = [key for key in value if value[key] is not None or key in nullable]
        if keys != list(value)[: len(keys)]:
            keys = _led_by(first, keys)
    return {key: restored(value[key], _required(value) if key == "properties" else ()) for key in keys}


def _restored_tool(tool: Any) -> Any:
    return _in_usual_order(restored(tool)) if _was_sorted(tool) else restored(tool)


def _was_sorted(tool: Any) -> bool:
    """Returns whether a tool comes from a table whose writer sorted the fields of every struct, as some do."""
    function = _function(tool)
    return isinstance(function, Struct) and "description" in function and list(function) == sorted(function)


def _in_usual_order(schema: Any) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    found = {key: _in_usual_order(schema[key]) for key in _led_by(USUAL_ORDER, list(schema))}
    if properties := _object(schema.get("properties")):
        found["properties"] = {x: _in_usual_order(properties[x]) for x in _led_by(_required(schema), list(properties))}
    return found


def _led_by(first: Sequence[str], keys: list[str]) -> list[str]:
    return [*dict.fromkeys([*(key for key in first if key in keys), *keys])]


def _function(tool: Any) -> Any:
    return _object(tool.get("function")) or tool


def _required(schema: Mapping[str, Any]) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
