"""Connected components of a graph of content IDs."""

from collections.abc import Sequence

import numpy as np

from earsift.arrays import IntArray


def find_components(
    first_ids: Sequence[int] | IntArray, second_ids: Sequence[int] | IntArray
) -> list[list[int]]:
    """Return the sorted nodes of each component, given the two ends of each edge."""
    if not len(first_ids):
        return []
    # Imported here because SciPy slows the start-up of commands that never need it.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    nodes, indices = np.unique(np.concatenate([first_ids, second_ids]), return_inverse=True)
    adjacency = coo_array((np.ones(len(first_ids)), tuple(indices.reshape(2, -1))), (len(nodes), len(nodes)))
    _, labels = connected_components(adjacency, directed=False)
    order = np.argsort(labels, kind="stable")
    return [component.tolist() for component in np.split(nodes[order], np.cumsum(np.bincount(labels))[:-1])]
