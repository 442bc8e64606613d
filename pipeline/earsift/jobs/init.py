"""The `init` command, which writes the example job files."""

import os
import shutil
from pathlib import Path

from earsift.errors import UsageError

_EXAMPLES_DIRECTORY = Path(__file__).with_name("examples")


def init(folder: str | os.PathLike[str] = "jobs") -> list[Path]:
    """Write commented job files for a crawl, a speech dataset, training and nightly runs.

    Existing files are never overwritten.

    Parameters
    ----------
    folder : str or path-like, default="jobs"
        The local output directory. It is created if it does not exist.

    Returns
    -------
    list of pathlib.Path
        The files that were written.

    Raises
    ------
    UsageError
        If `folder` already contains all of the files, or is not writable.

    Examples
    --------
    >>> import earsift
    >>> [path.name for path in earsift.init("jobs")]
    ['crawl.toml', 'nightly.toml', 'speech-set.toml', 'train.toml']
    """
    names = sorted(path.name for path in _EXAMPLES_DIRECTORY.glob("*.toml"))
    missing_names = [name for name in names if not os.path.lexists(Path(folder, name))]
    if not missing_names:
        raise UsageError(f"{folder} already contains {', '.join(names)}")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name in missing_names:
            shutil.copyfile(_EXAMPLES_DIRECTORY / name, Path(folder, name))
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    return [Path(folder, name) for name in missing_names]
