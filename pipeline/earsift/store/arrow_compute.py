"""Operations on Arrow columns and tables that the readers and writers of a store share."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from earsift.arrays import BoolArray


def to_numpy_mask(values: pa.Array | pa.ChunkedArray) -> BoolArray:
    """Convert the Arrow boolean `values` to a NumPy mask, with null as False."""
    return np.asarray(pc.fill_null(values, fill_value=False), bool)


def is_in(values: pa.Array | pa.ChunkedArray, value_set: Sequence[str] | pa.ChunkedArray) -> BoolArray:
    """Return a mask of the `values` that occur in `value_set`."""
    if not isinstance(value_set, pa.ChunkedArray):
        value_set = pa.array(value_set, pa.string())
    return to_numpy_mask(pc.is_in(values, value_set))


def align_rows(table: pa.Table, keys: pa.ChunkedArray, key_column: str) -> pa.Table:
    """Return, for each of `keys`, the row of `table` that has it in `key_column`, or a row of nulls."""
    return table.take(pc.index_in(keys, table[key_column]))


def conform_to_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `table` with exactly the columns of `schema`. Missing columns are filled with nulls."""
    column_names = set(table.column_names)
    columns = [
        table[field.name] if field.name in column_names else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)
