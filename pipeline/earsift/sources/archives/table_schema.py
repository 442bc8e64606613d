"""Finding the fields of a Parquet or Arrow schema that can hold audio, at any nesting depth."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

NO_AUDIO_ERROR = "no audio was found in this table; if it lists paths or URLs, pass it with --from-list"
SAMPLE_RATE_FIELD_NAME = re.compile(r"(?i)(?:audio_?)?(?:sampl(?:e|ing)_?rate|sr|rate|fs)")
LIST_TYPES = pa.ListType | pa.LargeListType | pa.FixedSizeListType
BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())

_WAVEFORM_FIELD_NAME = re.compile(
    r"(?i)(?:.*_)?(?:array|samples|waveform|wav|wave|signal|speech|pcm|audio(?:_?data)?)"
)
_RESULT_COLUMNS = {"id", "uri", "member"}  # a table with all of these columns is an earsift result table
_AUDIO_MIME_TYPE = "audio/*"

type FieldPath = tuple[str, ...]  # a column name, then nested struct field names; a list level adds none


class AudioField(NamedTuple):
    """A field that can hold audio."""

    is_waveform: bool  # True for an array of samples, False for the bytes of an encoded file
    mime_type: str | None  # None if each value's first bytes must be checked to tell whether it is audio


class AudioSchema:
    """The audio fields of a table, and the columns that are required to read them.

    Attributes
    ----------
    audio_fields : dict
        The fields to read as recordings, by path.
    audio_paths : set
        The paths of `audio_fields` and of their ancestors.
    non_metadata_paths : set
        The paths of all binary and waveform fields and of their ancestors.
    column_names : list of str
        The columns that hold audio or metadata.
    is_missing_audio : bool
        Whether the table has no audio field and is not one of earsift's result tables.
    """

    def __init__(self, schema: pa.Schema) -> None:
        candidates = dict(_find_candidate_fields(pa.struct(schema), (), has_sample_rate=False))
        self.audio_fields = _select_audio_fields(schema, candidates)
        self.audio_paths = _add_ancestors(self.audio_fields)
        self.non_metadata_paths = _add_ancestors(candidates)
        ignored_paths = self.non_metadata_paths - self.audio_paths
        self.column_names = [name for name in schema.names if (name,) not in ignored_paths]
        self.is_missing_audio = not self.audio_fields and not _RESULT_COLUMNS.issubset(schema.names)


def is_bytes_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a binary type or a list of 8-bit integers."""
    if data_type in BINARY_TYPES:
        return True
    return isinstance(data_type, LIST_TYPES) and data_type.value_type in (pa.int8(), pa.uint8())


def _is_waveform_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list of samples, or a list of such lists."""
    if not isinstance(data_type, LIST_TYPES) or is_bytes_type(data_type):
        return False
    sample_type = data_type.value_type
    if isinstance(sample_type, LIST_TYPES):
        sample_type = sample_type.value_type
    return pa.types.is_floating(sample_type) or pa.types.is_signed_integer(sample_type)


def _add_ancestors(paths: Iterable[FieldPath]) -> set[FieldPath]:
    return {path[: depth + 1] for path in paths for depth in range(len(path))}


def _find_candidate_fields(
    data_type: pa.DataType, path: FieldPath, *, has_sample_rate: bool
) -> Iterator[tuple[FieldPath, AudioField]]:
    """Yield the binary and waveform fields at or below `path`.

    A waveform requires `has_sample_rate`, which is true if an enclosing struct has a sample rate field.
    """
    data_type = getattr(data_type, "storage_type", data_type)  # unwraps an extension type
    child_types = {field.name: field.type for field in data_type} if pa.types.is_struct(data_type) else {}
    content_type = child_types.get("bytes", data_type)  # Hugging Face stores a file as {bytes, path}
    if has_sample_rate and _WAVEFORM_FIELD_NAME.fullmatch(path[-1]) and _is_waveform_type(data_type):
        yield path, AudioField(is_waveform=True, mime_type=_AUDIO_MIME_TYPE)
    elif path and is_bytes_type(content_type):
        is_file = content_type in BINARY_TYPES or bool(child_types)
        yield path, AudioField(is_waveform=False, mime_type=_AUDIO_MIME_TYPE if is_file else None)
    elif isinstance(data_type, LIST_TYPES):
        yield from _find_candidate_fields(data_type.value_type, path, has_sample_rate=has_sample_rate)
    else:
        has_sample_rate = has_sample_rate or any(map(SAMPLE_RATE_FIELD_NAME.fullmatch, child_types))
        for name, child_type in child_types.items():
            yield from _find_candidate_fields(child_type, (*path, name), has_sample_rate=has_sample_rate)


def _select_audio_fields(
    schema: pa.Schema, candidates: dict[FieldPath, AudioField]
) -> dict[FieldPath, AudioField]:
    """Return the `candidates` that are declared or named as audio, or else all that are not images."""
    explicit_fields = {}
    fallback_fields = {}
    for path, field in candidates.items():
        feature_type = _get_feature_type(schema, path)
        if feature_type == "Image":
            continue
        if feature_type == "Audio":
            explicit_fields[path] = field._replace(mime_type=_AUDIO_MIME_TYPE)
        elif field.is_waveform or "audio" in "/".join(path).lower():
            explicit_fields[path] = field
        else:
            fallback_fields[path] = field._replace(mime_type=None)
    return explicit_fields or fallback_fields


def _get_feature_type(schema: pa.Schema, path: FieldPath) -> str | None:
    """Return the Hugging Face feature type that the metadata of `schema` declares for `path`, if any."""
    try:
        feature = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        for name in path:
            feature = _get_element_feature(feature[name])
        return feature["_type"]
    except LookupError, ValueError, TypeError, RecursionError:
        return None


def _get_element_feature(feature: Any) -> Any:
    """Return `feature` without its list and sequence wrappers."""
    while isinstance(feature, list) or ("_type" in feature and "feature" in feature):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    return feature
