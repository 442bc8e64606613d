"""Task execution in the current process or on Dask. This package is independent of audio and stores."""
