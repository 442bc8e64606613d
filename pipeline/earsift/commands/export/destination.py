"""The destination of an export, which is staged in a hidden directory and published only when complete.

A single-file format is published by one rename. A directory is published by an atomic exchange with a
temporary copy or, where the file system has no such call, through an index that always names one complete
export. Publishing removes or overwrites only files that `storage.export_files` attributes to an export.

Data files are the clips, shards or label tracks. The index lists those of the current export for readers, and
the inventory lists those that earsift wrote and may therefore remove.
"""

import ctypes
import fcntl
import gzip
import os
import posixpath
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from earsift import storage
from earsift.commands.outputs import check_output, check_output_directory
from earsift.errors import EarsiftError, UsageError
from earsift.redaction import compute_short_hash
from earsift.storage import export_files
from earsift.storage.export_files import EXPORT_FILE_PREFIX, SKIPPED_ROWS_TABLE, ExportFileKind
from earsift.storage.overwrite import OutputRecognizer, check_overwrite, is_same_file, is_table
from earsift.store.rows import Rows

MAX_CONCURRENT_REQUESTS = 16  # concurrent requests for small files, which hides the latency of a bucket

# Names in a staging directory.
_OUTPUT_FILE = "file"
_EXCHANGE_DIRECTORY = "stand-in"  # the temporary copy that is exchanged with the output directory
_STAGED_SUFFIX = ".part"  # keeps a staged file from matching a reader's glob

# Constants of renameat2(2).
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@dataclass(frozen=True)
class Format:
    """An export format and the files that it writes."""

    name: str
    suffixes: tuple[str, ...] = ()  # of the output file; empty if the output is a directory
    data_kind: ExportFileKind | None = None
    table: str | None = None  # the name, after EXPORT_FILE_PREFIX, of the table of data files
    metadata_table_name: str | None = None  # that table's exact name, if the format's readers require one


def get_staged_url(staging_directory: str, name: str = _OUTPUT_FILE) -> str:
    """Return the URL at which the file `name` is staged. The default is the output file itself."""
    return storage.join(staging_directory, name + _STAGED_SUFFIX)


class Destination:
    """The output path `out` of an export, and the directory that holds its data files and tables."""

    def __init__(self, out: str, format: Format) -> None:
        self.format = format
        self._is_directory = not format.suffixes
        self.out = os.path.realpath(out) if self._is_directory and os.path.islink(out) else out
        if self._is_directory:
            self.directory = self.out
        else:
            self.directory = out + (export_files.MANIFEST_AUDIO_SUFFIX if format.data_kind else ".errors")
        self._index_name = f"{EXPORT_FILE_PREFIX}{format.name}.index"
        self._index_url = storage.join(self.directory, self._index_name)
        self._index_revision: str | None = None
        self._has_store = True
        self._parent_directory, name = posixpath.split(self.out)
        # Each export stages in its own subdirectory of a root, so a killed export's workers cannot interfere.
        output_name = f"{name}/{format.name}" if self._is_directory else name
        root_name = f".{EXPORT_FILE_PREFIX}{compute_short_hash(output_name)}"
        self._outer_staging_root = storage.join(self._parent_directory, root_name)
        self._inner_staging_root = storage.join(self.out, root_name)

    def has_data(self) -> bool:
        """Return whether the destination holds an earlier export that is not empty."""
        if not self._is_directory:
            return storage.exists(self.out) and _has_rows(self.out)
        return bool(self._read_index()) or any(
            map(self._is_data_name, self._find_owned_names(self.directory))
        )

    def check_output(self, rows: Rows, cuts: str | os.PathLike[str] | None = None) -> None:
        """Raise UsageError if an export of `rows` cannot be written, or would overwrite a foreign file."""
        store_url = rows.store.url if rows.store else None
        self._has_store = store_url is not None
        inputs = [*rows.list_input_files(), *([] if cuts is None else [cuts])]
        if self._is_directory:
            check_output_directory(self.out, store=store_url)
            storage.check_writable(storage.join(self.out, EXPORT_FILE_PREFIX))
        else:
            check_output(self.out, is_table, inputs=inputs, store=store_url)
        for name, is_earsift_table in self._get_table_recognizers().items():
            if name != SKIPPED_ROWS_TABLE:  # written only if rows are skipped, so `publish` checks it
                check_overwrite(storage.join(self.directory, name), is_earsift_table, inputs)

    def check_sources(self, uris: Iterable[str]) -> None:
        """Raise UsageError if the export would replace one of its source `uris`, or write beside them."""
        names_by_directory: dict[str, list[str]] = {}
        for uri in uris:
            directory, name = posixpath.split(uri)
            # A store's run records name its input directories, but a results file has none.
            if self._is_data_name(name) or not self._has_store:
                names_by_directory.setdefault(directory, []).append(name)
        for directory, names in names_by_directory.items():
            if self.format.data_kind and is_same_file(directory, self.directory):
                conflicts = (
                    self.format.data_kind.select_exported(directory, names) if self._has_store else names
                )
                if conflicts:
                    raise UsageError(
                        f"the output directory of the export holds its own source "
                        f"{storage.join(directory, min(conflicts))!r}; choose another --out, "
                        "or remove those rows with `prune --forget`"
                    )

    @contextmanager
    def open_staging_directory(self) -> Iterator[str]:
        """Yield a new staging directory. Remove it afterwards, with those that killed exports left."""
        is_outer = not self._is_directory or _can_exchange(self.out)
        root = self._outer_staging_root if is_outer else self._inner_staging_root
        staging_directory = storage.join(root, uuid.uuid4().hex)
        with ExitStack() as staging_lock:
            with _lock_directory(self._parent_directory):
                if self._is_directory:
                    self._index_revision = storage.get_revision(self._index_url)
                indexed_directories = self._remove_staging_directories(self._list_staging_directories())
                if storage.is_local(staging_directory):
                    os.makedirs(staging_directory)
                staging_lock.enter_context(_lock_directory(staging_directory))
            try:
                yield staging_directory
            finally:
                staging_lock.close()
                # If this fails, the next export cleans up.
                with suppress(OSError, EarsiftError), _lock_directory(self._parent_directory):
                    self._remove_staging_directories([*indexed_directories, staging_directory])

    def publish(self, staging_directory: str, names: Sequence[str]) -> None:
        """Replace the earlier export with the files `names`, and the output file if the format has one.

        A name that is not staged refers to a reused data file, which is already in the output directory.
        """
        with _lock_directory(self._parent_directory):
            staged_names = {
                name.removesuffix(_STAGED_SUFFIX) for name in storage.list_names(staging_directory)
            }
            existing_names = set(storage.list_names(self.directory))
            reused_names = set(names) - staged_names
            reused_files_exist = reused_names <= existing_names and all(map(self._is_data_name, reused_names))
            if not reused_files_exist or not (self._is_directory or _OUTPUT_FILE in staged_names):
                raise EarsiftError(
                    f"files for {self.out} went missing: another export to it has begun,"
                    f" or the workers do not share {self._parent_directory}"
                )
            old_names = self._find_owned_names(self.directory, existing_names)
            for name in sorted(existing_names.intersection(names) - old_names):
                # A valid data file may be replaced even if the inventory does not list it.
                is_earsift_output = (
                    self.format.data_kind.has_exported_content if self.format.data_kind else None
                )
                if not (is_earsift_output and self._is_data_name(name)):
                    is_earsift_output = self._get_table_recognizers().get(name, lambda _: False)
                check_overwrite(storage.join(self.directory, name), is_earsift_output)
                old_names.add(name)

            if not self._is_directory:
                self._publish_file(staging_directory, names, reused_names, old_names)
            elif (
                reused_names
                or not staging_directory.startswith(self._outer_staging_root)
                or not self._publish_by_exchange(staging_directory, names, old_names)
            ):
                self._publish_by_index(staging_directory, names, reused_names, old_names)
            self._write_inventory(staging_directory, names)

    def _publish_file(
        self, staging_directory: str, names: Sequence[str], reused_names: set[str], old_names: set[str]
    ) -> None:
        """Publish the output file. Clip names hold a hash, so the earlier manifest is valid until then."""
        self._write_inventory(staging_directory, old_names.union(names))
        _copy_staged_files(staging_directory, set(names) - reused_names, self.directory)
        storage.copy(get_staged_url(staging_directory), self.out)
        _remove_files(self.directory, old_names.difference(names))

    def _publish_by_exchange(self, staging_directory: str, names: Sequence[str], old_names: set[str]) -> bool:
        """Swap in a hard-linked copy of the directory, update the original, and swap it back.

        The original directory is restored because it may be mounted in a container or be a shell's working
        directory. Return False if the file system cannot do this.
        """
        exchange_directory = storage.join(staging_directory, _EXCHANGE_DIRECTORY)

        def get_ignored_names(directory: str, _: list[str]) -> set[str]:
            return old_names if directory == self.directory else set()

        try:
            os.makedirs(self.directory, exist_ok=True)
            self._write_inventory(staging_directory, old_names.union(names))
            shutil.copytree(
                self.directory,
                exchange_directory,
                symlinks=True,
                ignore=get_ignored_names,
                copy_function=os.link,
            )
            _copy_staged_files(staging_directory, names, exchange_directory)
            exchange_directories(exchange_directory, self.directory)
        except OSError:
            shutil.rmtree(exchange_directory, ignore_errors=True)
            return False
        _remove_files(exchange_directory, old_names)
        _copy_staged_files(staging_directory, names, exchange_directory)
        exchange_directories(exchange_directory, self.directory)
        return True

    def _publish_by_index(
        self, staging_directory: str, names: Sequence[str], reused_names: set[str], old_names: set[str]
    ) -> None:
        """Point the index at the staged files, replace the old files, and point the index at the new ones.

        All old files are removed before a new one is added, so a glob never matches files of two exports.
        """
        data_names = list(filter(self._is_data_name, names))
        current_paths = [
            name
            if name in reused_names
            else posixpath.relpath(get_staged_url(staging_directory, name), self.directory)
            for name in data_names
        ]
        try:
            storage.replace_if_unchanged(self._index_url, _encode_lines(current_paths), self._index_revision)
        except storage.WriteConflictError:
            raise EarsiftError(f"another export to {self.out} was published first, and is kept") from None
        self._write_inventory(staging_directory, old_names.union(names))
        _remove_files(self.directory, old_names - reused_names - {self._index_name})
        _copy_staged_files(staging_directory, set(data_names) - reused_names, self.directory)
        # Tables come last, because they name the data files.
        _copy_staged_files(staging_directory, set(names).difference(data_names), self.directory)
        storage.write_bytes(self._index_url, _encode_lines(data_names))

    def _write_inventory(self, staging_directory: str, names: Iterable[str]) -> None:
        """Write the data files among `names` to the inventory, unless it already lists exactly those."""
        kind = self.format.data_kind
        data_names = set(filter(self._is_data_name, names))
        if kind is None or data_names == (kind.read_inventory(self.directory) or set()):
            return
        inventory_url = storage.join(self.directory, kind.inventory_name)
        content = _encode_lines(sorted(data_names))
        if not data_names:
            storage.remove(inventory_url)
        elif storage.is_local(inventory_url):
            # Staged first, so that a kill leaves no temporary file in the output directory.
            staged_url = get_staged_url(staging_directory, kind.inventory_name)
            storage.write_bytes(staged_url, content)
            storage.copy(staged_url, inventory_url)
        else:
            storage.write_bytes(inventory_url, content)

    def _read_index(self) -> str:
        if not storage.exists(self._index_url):
            return ""
        return storage.read_bytes(self._index_url).decode(errors="replace")

    def _is_index(self, url: str) -> bool:
        paths = storage.read_bytes(url).decode(errors="replace").splitlines()
        return all(
            self._is_data_name(posixpath.basename(path).removesuffix(_STAGED_SUFFIX)) for path in paths
        )

    def _is_data_name(self, name: str) -> bool:
        return self.format.data_kind is not None and self.format.data_kind.matches_name(name)

    def _get_table_recognizers(self) -> dict[str, OutputRecognizer]:
        """Return, by file name, the test of whether an export wrote each file that has a fixed name."""
        recognizers = {SKIPPED_ROWS_TABLE: export_files.is_skipped_rows_table}
        if self._is_directory:
            recognizers[self._index_name] = self._is_index
        if self.format.table:
            recognizers[EXPORT_FILE_PREFIX + self.format.table] = export_files.is_track_table
        if self.format.metadata_table_name:
            recognizers[self.format.metadata_table_name] = export_files.is_audiofolder_table
        return recognizers

    def _find_owned_names(self, directory: str, names: Collection[str] | None = None) -> set[str]:
        """Return those of `names`, by default all in `directory`, that an export of this format wrote."""
        if names is None:
            names = set(storage.list_names(directory))
        owned_names = (
            self.format.data_kind.select_exported(directory, names) if self.format.data_kind else set()
        )
        for name, is_earsift_table in self._get_table_recognizers().items():
            if name in names and is_earsift_table(storage.join(directory, name)):
                owned_names.add(name)
        return owned_names

    def _list_staging_directories(self) -> list[str]:
        roots = []
        if not self._is_directory or storage.is_local(self.out):
            roots.append(self._outer_staging_root)
        if self._is_directory:
            roots.append(self._inner_staging_root)
        return [storage.join(root, name) for root in roots for name in storage.list_names(root)]

    def _remove_staging_directories(self, directories: Iterable[str]) -> list[str]:
        """Remove the `directories` that no running export has locked. Return those that the index needs."""
        index = self._read_index() if self._is_directory else ""
        indexed_directories = []
        for directory in directories:
            if posixpath.basename(directory) in index:
                indexed_directories.append(directory)
            elif not storage.is_local(directory):
                _remove_files(directory, storage.list_names(directory))
            else:
                with suppress(BlockingIOError), _lock_directory(directory, fcntl.LOCK_NB):
                    self._restore_user_files(Path(directory, _EXCHANGE_DIRECTORY))
                    shutil.rmtree(directory, ignore_errors=True)
                with suppress(OSError):
                    os.rmdir(posixpath.dirname(directory))
        return indexed_directories

    def _restore_user_files(self, exchange_directory: Path) -> None:
        """Move to the output directory the files that the user saved while it was exchanged."""
        owned_names = self._find_owned_names(str(exchange_directory))
        # Removed before the inventory is, so that a kill cannot leave them looking like the user's.
        _remove_files(str(exchange_directory), owned_names)
        if self.format.data_kind:
            _remove_files(str(exchange_directory), [self.format.data_kind.inventory_name])
        for path in list(exchange_directory.rglob("*")):
            if not os.path.lexists(path):  # moved with its parent
                continue
            target = Path(self.directory, path.relative_to(exchange_directory))
            if not os.path.lexists(target) or (
                path.is_file() and path.lstat().st_mtime > target.lstat().st_mtime
            ):
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)


def exchange_directories(first_path: str, second_path: str) -> None:
    """Exchange two directories atomically with Linux's renameat2, which `os` does not expose."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    arguments = (_AT_FDCWD, os.fsencode(first_path), _AT_FDCWD, os.fsencode(second_path), _RENAME_EXCHANGE)
    if rename is None or rename(*arguments) != 0:
        raise OSError(ctypes.get_errno(), "cannot exchange directories", second_path)


def _has_rows(url: str) -> bool:
    """Return whether the table `url` has a row. A file that cannot be parsed is assumed to have one."""
    name = url.lower()
    with storage.open_reader(url) as file, suppress(ValueError, EOFError, gzip.BadGzipFile):
        if name.endswith(".parquet"):
            return pq.read_metadata(file).num_rows > 0
        head = (gzip.GzipFile(fileobj=file) if name.endswith(".gz") else file).read(2**20)
        header_line_count = 1 if name.endswith(".csv") else 0
        return len(head.splitlines()) > header_line_count
    return True


def _can_exchange(directory: str) -> bool:
    is_mount_or_cwd = os.path.ismount(directory) or Path.cwd().is_relative_to(os.path.realpath(directory))
    return (
        storage.is_local(directory) and not is_mount_or_cwd and os.access(os.path.dirname(directory), os.W_OK)
    )


def _encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _copy_staged_files(staging_directory: str, names: Iterable[str], directory: str) -> None:
    _run_in_threads(
        lambda name: storage.copy(get_staged_url(staging_directory, name), storage.join(directory, name)),
        names,
    )


def _remove_files(directory: str, names: Iterable[str]) -> None:
    _run_in_threads(lambda name: storage.remove(storage.join(directory, name)), names)


def _run_in_threads(function: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        list(pool.map(function, names))


@contextmanager
def _lock_directory(directory: str, flags: int = 0) -> Iterator[None]:
    """Lock a local directory against other exports. Buckets and some network file systems have no locks."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield
