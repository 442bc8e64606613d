"""Complete listings of inputs, computed in the test process."""

from earsift.sources.listing.inputs import resolve_inputs
from earsift.sources.listing.listing import create_root_scope, list_scopes


def list_rows(*inputs, lists=(), max_entries=1000):
    """Return the listing of `inputs` and `lists`, sorted by `uri`, in steps of `max_entries`."""
    scopes = [
        create_root_scope(source) for source in resolve_inputs([str(location) for location in inputs], lists)
    ]
    rows = []
    while scopes:
        table, scopes = list_scopes(scopes, max_entries)
        rows += table.to_pylist()
    return sorted(rows, key=lambda row: row["uri"])


def list_relative_paths(root, *inputs, **options):
    """Return the sorted paths of the files of `inputs`, relative to `root`."""
    return [row["uri"].removeprefix(f"{root}/") for row in list_rows(*inputs, **options)]
