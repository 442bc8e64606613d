"""Access to a source's files at its pinned version, from git or from a Debian package."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from recipe.sources import FileReader, Source

# Files of this size or more are skipped in every repository. That keeps downloads small, and makes a full
# clone give the same files as a partial one.
BLOB_LIMIT_BYTES = 4 << 20


@dataclass(frozen=True)
class SourceFiles:
    """The relative paths of a source's files, and a function that reads one."""

    paths: list[str]
    read_file: FileReader


def run_git(git_directory: Path, *arguments: str) -> bytes:
    """Run git on `git_directory`, and return its standard output."""
    command = ["git", f"--git-dir={git_directory}", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def fetch_commit(url: str, commit: str, repository: Path) -> None:
    """Fetch `commit` into the bare `repository`, without its history or large files."""
    repository.mkdir(parents=True, exist_ok=True)
    run_git(repository, "init", "--quiet", "--bare")
    run_git(repository, "config", "remote.origin.url", url)
    blob_filter = f"--filter=blob:limit={BLOB_LIMIT_BYTES}"
    run_git(repository, "fetch", "--quiet", "--depth=1", blob_filter, "origin", commit)


def list_git_files(repository: Path, commit: str) -> SourceFiles:
    """Return the files of `commit` that are smaller than `BLOB_LIMIT_BYTES`."""
    git_directory = repository / ".git" if (repository / ".git").exists() else repository
    # Querying the size of a missing blob would make a partial clone download it, so list local objects only.
    object_lines = run_git(git_directory, "cat-file", "--batch-all-objects", "--batch-check").decode()
    small_object_ids = {
        object_id
        for object_id, _, size in map(str.split, object_lines.splitlines())
        if int(size) < BLOB_LIMIT_BYTES
    }
    tree_listing = run_git(git_directory, "ls-tree", "-rz", commit).decode(errors="replace")
    blob_ids = {}
    for entry in tree_listing.split("\0")[:-1]:
        header, path = entry.split("\t", 1)
        _mode, _type, object_id = header.split()
        if object_id in small_object_ids:
            blob_ids[path] = object_id
    return SourceFiles(
        list(blob_ids), lambda path: run_git(git_directory, "cat-file", "blob", blob_ids[path])
    )


@contextmanager
def open_debian_files(package: str, version: str, download_directory: Path) -> Iterator[SourceFiles]:
    """Download `package` unless it is cached, and extract it into a temporary directory."""
    download_directory.mkdir(parents=True, exist_ok=True)
    archive_pattern = f"{package}_{version.replace(':', '%3a')}_*.deb"
    if not any(download_directory.glob(archive_pattern)):
        command = ["apt-get", "download", "-qq", f"{package}={version}"]
        subprocess.run(command, cwd=download_directory, check=True)
    with tempfile.TemporaryDirectory(dir=download_directory) as temporary_directory:
        root = Path(temporary_directory)
        subprocess.run(["dpkg-deb", "-x", next(download_directory.glob(archive_pattern)), root], check=True)
        paths = [
            str(path.relative_to(root))
            for path in root.rglob("*")
            if path.is_file() and not path.is_symlink()
        ]
        yield SourceFiles(paths, lambda path: (root / path).read_bytes())


@contextmanager
def open_source_files(
    source: Source, download_directory: Path, mirror_directory: Path | None
) -> Iterator[SourceFiles]:
    """Open the files of `source`. With `mirror_directory`, read its `owner/name` instead of GitHub."""
    if source.debian:
        with open_debian_files(source.debian, source.version, download_directory) as files:
            yield files
        return
    if mirror_directory:
        repository = mirror_directory / source.github
        if not repository.is_dir():
            raise ValueError(f"the mirror {repository} is not a directory")
    else:
        repository = download_directory / source.github
        fetch_commit(f"https://github.com/{source.github}.git", source.version, repository)
    yield list_git_files(repository, source.version)
