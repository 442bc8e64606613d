"""Numba compilation of the per-sample loops. Importing this module imports Numba, which is slow."""

from collections.abc import Callable
from typing import Any

import numba

REASSOCIATION_FLAGS = {"contract", "reassoc", "nsz"}  # LLVM fast-math flags


def compile_kernel(signature: str, *, reassociate: bool = False) -> Callable[[Any], Any]:
    """Return a decorator that compiles a function for `signature` at import, with an on-disk cache.

    With `reassociate`, the compiler may reorder additions, which lets it vectorize sums.
    """
    fastmath = REASSOCIATION_FLAGS if reassociate else {"contract"}

    def compile_function(function: Any) -> Any:
        try:
            return numba.njit(signature, cache=True, fastmath=fastmath)(function)
        except Exception:  # no cache directory is writable, or the cache is corrupt
            return numba.njit(signature, fastmath=fastmath)(function)

    return compile_function
