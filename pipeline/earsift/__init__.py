"""Sort crawled audio into speech, music and other.

The names in `__init__.pyi` are imported on first use, so a command loads only the libraries that it needs.
"""

import os

import lazy_loader

# Tables received from other workers have unaligned buffers. By default, Arrow warns about each of them.
os.environ.setdefault("ACERO_ALIGNMENT_HANDLING", "reallocate")
del os

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
