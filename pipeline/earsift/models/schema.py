"""The schema of model files: dataclasses of arrays as a JSON tree plus named arrays. Nothing is pickled.

A class declares its serialized kind and its keys with `register_schema`. Kinds, keys and the order of keys
are part of the file format, and of model names and encoder hashes, so they must never change. Classes
and fields can be renamed and reordered: a field whose name is not its key declares the key with
`make_key_metadata`, and a mismatch raises `TypeError` at import.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from earsift.audio.features.cepstra import CepstraSettings
from earsift.audio.features.frames import FrameSettings

_KEY_METADATA = "serialized_key"


class _Schema(NamedTuple):
    kind: str
    field_names: dict[str, str]  # by serialized key, in serialization order


_SCHEMAS: dict[type, _Schema] = {}
_CLASSES_BY_KIND: dict[str, type] = {}  # the only classes that a model file can instantiate


def make_key_metadata(key: str) -> dict[str, str]:
    """Return the `dataclasses.field` metadata that gives a field the serialized name `key`."""
    return {_KEY_METADATA: key}


def register_schema[T: type](kind: str, keys: Sequence[str]) -> Callable[[T], T]:
    """Return a decorator that registers a dataclass as `kind`, with its fields in the order of `keys`."""

    def register_class(cls: T) -> T:
        _add_schema(cls, kind, keys, _get_field_names(cls))
        return cls

    return register_class


def _add_schema(cls: type, kind: str, keys: Sequence[str], field_names: Mapping[str, str]) -> None:
    if set(field_names) != set(keys):
        raise TypeError(
            f"{cls.__name__} must have the serialized keys {list(keys)}, got {list(field_names)}; "
            "declare the key of a renamed field with make_key_metadata"
        )
    _SCHEMAS[cls] = _Schema(kind, {key: field_names[key] for key in keys})
    _CLASSES_BY_KIND[kind] = cls


def _get_field_names(cls: Any) -> dict[str, str]:
    return {field.metadata.get(_KEY_METADATA, field.name): field.name for field in dataclasses.fields(cls)}


def _register_audio_settings() -> None:
    """Register the settings classes of `earsift.audio`, which cannot import this module."""
    keys: list[Any] = ["rate", "window", "hop", "fft", "bands", "floor_db", "step_db"]
    # An instance in which each field holds its own serialized key.
    frame_keys = FrameSettings(
        sample_rate=keys[0],
        window_length=keys[1],
        hop_length=keys[2],
        fft_size=keys[3],
        band_count=keys[4],
        floor_db=keys[5],
        step_db=keys[6],
    )
    field_names = {key: name for name, key in dataclasses.asdict(frame_keys).items()}
    _add_schema(FrameSettings, "FrameSettings", keys, field_names)
    register_schema("CepstraSettings", ["count", "deltas", "centred", "stride", "range_db", "bands"])(
        CepstraSettings
    )


_register_audio_settings()


def is_serializable(value: object) -> bool:
    """Return whether the class of `value` is registered with `register_schema`."""
    return type(value) in _SCHEMAS


def serialize(value: Any, arrays: dict[str, np.ndarray], path: str = "model", *, strict: bool = True) -> Any:
    """Return the JSON tree of `value`, and add its arrays to `arrays` under their paths in the tree.

    An unregistered class raises `TypeError` if `strict`. Otherwise a dataclass is described by its Python
    names, which is enough for a cache key but cannot be deserialized.
    """
    if isinstance(value, np.ndarray):
        arrays[path] = value
        return {"array": path}
    if dataclasses.is_dataclass(value):
        cls = type(value)
        if strict and cls not in _SCHEMAS:
            raise TypeError(f"{path} has type {cls.__name__}, which a model file cannot contain")
        schema = _SCHEMAS.get(cls) or _Schema(cls.__name__, _get_field_names(cls))
        fields = {
            key: serialize(getattr(value, name), arrays, f"{path}.{key}", strict=strict)
            for key, name in schema.field_names.items()
        }
        return {"kind": schema.kind, "fields": fields}
    if isinstance(value, tuple | list):
        return [serialize(item, arrays, f"{path}.{index}", strict=strict) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {"json": value}
    if isinstance(value, np.generic):
        return value.item()
    if strict and not isinstance(value, str | int | float | None):
        raise TypeError(f"{path} has type {type(value).__name__}, which a model file cannot contain")
    return value


def deserialize(tree: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Invert `serialize`. Lists become tuples, and an unknown kind or key raises `KeyError`."""
    match tree:
        case {"array": path}:
            return arrays[path]
        case {"kind": kind, "fields": fields}:
            cls = _CLASSES_BY_KIND[kind]
            field_names = _SCHEMAS[cls].field_names
            return cls(**{field_names[key]: deserialize(item, arrays) for key, item in fields.items()})
        case {"json": value}:
            return value
        case list():
            return tuple(deserialize(item, arrays) for item in tree)
    return tree


def compute_hash(value: Any) -> str:
    """Return 12 hexadecimal digits of a hash over the structure and all the numbers of `value`."""
    arrays: dict[str, np.ndarray] = {}
    tree = serialize(value, arrays, strict=False)
    hasher = hashlib.sha256(json.dumps(tree, sort_keys=True).encode())
    for array in arrays.values():
        hasher.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return hasher.hexdigest()[:12]
