"""One module or subpackage for each command: its Python function and its Dask tasks."""
