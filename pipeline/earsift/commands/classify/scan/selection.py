"""Matching of catalog entries against the inputs of one run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from earsift.arrays import BoolArray
from earsift.sources.listing.inputs import Input
from earsift.store.arrow_compute import is_in, to_numpy_mask
from earsift.store.catalog import PATTERN_TAG, get_list_tag


def get_input_tag(source: Input) -> str:
    """Return the tag that the catalog gives to the files listed by `source`."""
    return get_list_tag(source.name) if source.kind == "list" else PATTERN_TAG


def _match_entries(source: Input, entries: pa.Table) -> BoolArray:
    if source.kind == "list":
        return to_numpy_mask(pc.match_substring(entries["tags"], get_input_tag(source)))
    return source.match_uris(entries["uri"].combine_chunks())


@dataclass(frozen=True)
class InputSelection:
    """The inputs of one run. Single files are matched together, because a shell may pass thousands."""

    inputs: Sequence[Input]

    @cached_property
    def _collections(self) -> list[Input]:
        """The directories, globs and lists among the inputs."""
        return [source for source in self.inputs if source.kind != "file"]

    @cached_property
    def _file_uris(self) -> list[str]:
        return [source.name for source in self.inputs if source.kind == "file"]

    def match_entries(self, entries: pa.Table) -> BoolArray:
        """Return a mask of the catalog `entries` that belong to any input."""
        is_match = is_in(entries["uri"], self._file_uris)
        for source in self._collections:
            is_match = is_match | _match_entries(source, entries)
        return is_match

    def list_matching_inputs(self, entries: pa.Table) -> list[str]:
        """Return the names of the inputs to which any of the catalog `entries` belongs."""
        names = entries["uri"].filter(is_in(entries["uri"], self._file_uris)).to_pylist()
        return names + [source.name for source in self._collections if _match_entries(source, entries).any()]

    def sum_by_input(self, entries: pa.Table, values: np.ndarray) -> Counter[str]:
        """Sum `values`, one for each of the catalog `entries`, by input. Single files count as one input."""
        masks = {source.name: _match_entries(source, entries) for source in self._collections}
        masks["the set of named files"] = is_in(entries["uri"], self._file_uris)
        totals = Counter({name: round(values[is_match].sum()) for name, is_match in masks.items()})
        return +totals  # without the zero counts

    def match_removable(self, entries: pa.Table) -> BoolArray:
        """Return a mask of the catalog `entries` to remove if these inputs do not list them.

        An entry that came only from `--from-list` files is kept if a list outside these inputs contains it.
        """
        remaining_tags = entries["tags"]
        for source in self._collections:
            if source.kind == "list":
                remaining_tags = pc.replace_substring(remaining_tags, get_input_tag(source), "")
        path_inputs = InputSelection([source for source in self.inputs if source.kind != "list"])
        return path_inputs.match_entries(entries) | to_numpy_mask(pc.equal(remaining_tags, ""))
