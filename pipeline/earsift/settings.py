"""Validation of user-supplied settings against a dataclass."""

import dataclasses
import difflib
import typing
from collections.abc import Container, Iterable, Mapping
from typing import Any

from earsift.errors import UsageError


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return the end of an error message for an unknown `value`: the closest of `choices`, or all of them."""
    choices = sorted(choices)
    matches = difflib.get_close_matches(value.lower(), choices, n=1)
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(choices)}"


def parse_settings[T](settings_class: type[T], values: Mapping[str, Any], source: str) -> T:
    """Build the dataclass `settings_class` from `values`. Raise `UsageError` naming `source` and the key."""
    import pydantic  # slow to import, and most commands need only `suggest_choice`

    _check_keys(settings_class, values, source)
    try:
        return pydantic.TypeAdapter(settings_class).validate_python(values)
    except pydantic.ValidationError as error:
        details = error.errors()
    for detail in details:
        # pydantic wraps a `ValueError` from `__post_init__`. A `UsageError` already names its setting.
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, UsageError):
            raise cause
    key = ".".join(map(str, details[0]["loc"]))
    message = details[0]["msg"].replace("a valid tuple", "a list, in square brackets")
    raise UsageError(f"{source}: {key}: {message}")


def require_setting(condition: object, message: str) -> None:
    """Raise `UsageError` unless `condition` is true. `message` names the setting and its valid values."""
    if not condition:
        raise UsageError(f"settings: {message}")


def _check_keys(
    settings_class: Any, values: Mapping[str, Any], source: str, parent_keys: Container[str] = ()
) -> None:
    """Raise `UsageError` for a key of `values` or its nested tables that is not a dataclass field."""
    field_types = typing.get_type_hints(settings_class)
    for key, value in values.items():
        if key not in field_types:
            if key in parent_keys:
                raise UsageError(f"{source}: {key!r} belongs above the first table")
            raise UsageError(f"{source}: unknown key {key!r}; {suggest_choice(key, field_types)}")
        tables = value if isinstance(value, list) else [value]
        for nested_class in (field_types[key], *typing.get_args(field_types[key])):
            for table in tables:
                if dataclasses.is_dataclass(nested_class) and isinstance(table, Mapping):
                    _check_keys(nested_class, table, f"{source} [{key}]", field_types)
