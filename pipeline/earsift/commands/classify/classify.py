"""The `classify` function: scan the inputs, bring every shard up to date, and write the rows."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from earsift import storage
from earsift.commands.classify import output
from earsift.commands.classify.plan import ClassifyPlan, load_models, resolve_contents
from earsift.commands.classify.scan.scan import scan_inputs
from earsift.commands.classify.scan.selection import InputSelection
from earsift.commands.classify.schedule import update_store
from earsift.commands.session import open_session
from earsift.errors import UsageError
from earsift.models.model import Model
from earsift.settings import suggest_choice
from earsift.sources.listing.inputs import check_inputs_accessible, resolve_inputs
from earsift.storage.tables import check_suffix
from earsift.store.layout import Store
from earsift.store.runs import record_startup_errors, start_run

if TYPE_CHECKING:
    from distributed import Client

Path = str | os.PathLike[str]

KEEP_CHOICES = ("frames", "vectors", "none")
MIN_LISTEN_S = 1.0
MAX_LISTEN_S = 3600.0
_MAX_PREFLIGHT_INPUTS = 20  # number of inputs that each cluster worker checks for access before the run


@dataclass(frozen=True)
class Classification:
    """The result of `classify`.

    The tables are returned only if `classify` was called with neither `out` nor `store`.

    Parameters
    ----------
    summary : dict
        The counts and errors of the run, as `earsift classify --json` prints them. Its keys include `items`,
        `decoded`, `status`, `labels`, `failures` and `shortfall` (the reasons why the run is incomplete).
    rows : pyarrow.Table or None, default=None
        One row for each recording.
    segments : pyarrow.Table or None, default=None
        One row for each segment, if segments were requested.
    utterances : pyarrow.Table or None, default=None
        One row for each utterance, if utterances were requested.

    Examples
    --------
    >>> import earsift
    >>> result = earsift.classify("crawl/speech0.mp3", segments=True, workers=1)
    >>> result.rows["status"].to_pylist()
    ['ok']
    >>> result.segments["start_s"][0].as_py()
    0.0
    >>> result.complete
    True
    """

    summary: dict[str, Any]
    rows: pa.Table | None = field(default=None, repr=False)
    segments: pa.Table | None = field(default=None, repr=False)
    utterances: pa.Table | None = field(default=None, repr=False)

    @property
    def complete(self) -> bool:
        """Whether `summary["shortfall"]` is empty. If it is not, the command exits with status 1."""
        return not self.summary["shortfall"]


def classify(
    inputs: Path | Sequence[Path] = (),
    *,
    from_list: Path | Sequence[Path] = (),
    models: Path | Model | Sequence[Path | Model] = (),
    out: Path | None = None,
    store: Path | None = None,
    segments: bool = False,
    utterances: bool = False,
    listen: float | None = None,
    keep: str | None = None,
    retry_failed: bool = False,
    reread: bool = False,
    allow_removals: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    client: "Client | None" = None,
) -> Classification:
    """Label every recording in files, directories, globs and archives.

    A recording that cannot be read or decoded gets a row with a `status` and an `error`, and raises nothing.

    Parameters
    ----------
    inputs : path-like or sequence of path-like, default=()
        Files, directories, globs and archives, as paths or fsspec URLs.
    from_list : path-like or sequence of path-like, default=()
        Files that list paths or URLs: one on each line, or in a CSV, Parquet or JSON Lines table.
    models : path-like, Model or sequence of these, default=()
        Bundled model names such as "content" and "gender", model files, or loaded models. They are added to
        the models of `store`, and replace those for the same task. A model that applies only to one label
        of a bundled model, as "gender" does to speech, adds that model. Without any, "content" is used.
    out : path-like, optional
        A `.parquet`, `.csv` or `.jsonl` file for the rows of these inputs. Segments and utterances are
        written next to it.
    store : path-like, optional
        A directory or URL that keeps the results, so that later runs process only what has changed. A store
        retains the models, `segments`, `utterances` and `keep` of earlier runs.
    segments : bool, default=False
        Whether to compute a timeline of labeled segments for each recording.
    utterances : bool, default=False
        Whether to split speech at its pauses into utterances of up to 30 s. Implies `segments`.
    listen : float, optional
        Decode only this many seconds of each long recording, from 1 to 3600, in evenly spaced excerpts. Up to
        four times as much is decoded if the excerpts disagree. Incompatible with segments and utterances.
    keep : {"frames", "vectors", "none"}, optional
        The features that `store` caches for later models: log-mel frames and encoder vectors, only the
        vectors, or nothing. The default is the store's setting, which is "frames" for a new store.
    retry_failed : bool, default=False
        Whether to retry rows with permanent errors. Transient errors are always retried.
    reread : bool, default=False
        Whether to decode again the recordings that an earlier version of the reader decoded.
    allow_removals : bool, default=False
        Whether to proceed if over a tenth of the recordings of an input are missing or no longer decode.
    workers : int, optional
        The number of local worker processes. The default is one for each core.
    scheduler : str, optional
        The address or scheduler file of a Dask cluster to run on.
    client : distributed.Client, optional
        A connected Dask client to run on.

    Returns
    -------
    Classification
        The summary and, if neither `out` nor `store` is given, the tables.

    Raises
    ------
    UsageError
        If an argument is invalid, an input does not exist, or the models are incompatible.
    EarsiftError
        If the run cannot finish, for example because another run holds the store, a server is unavailable,
        or over a tenth of an input is missing and `allow_removals` is false.

    Examples
    --------
    >>> import earsift
    >>> result = earsift.classify("crawl/", models=["content", "gender"], out="results.parquet", workers=1)
    >>> result.summary["status"]
    {'ok': 6}

    With a store, unchanged recordings are not decoded again:

    >>> [earsift.classify("crawl/", store="new-store", workers=1).summary["decoded"] for _ in range(2)]
    [6, 0]
    """
    with record_startup_errors(store, "classify"):
        validate_arguments(out=out, segments=segments or utterances, listen=listen, keep=keep)
        selection = _resolve_inputs(inputs, from_list)
        requested_models = load_models(_to_sequence(models))
        output_url = None if out is None else storage.to_absolute_uri(out)
        if output_url:
            output.check_outputs(output_url, selection, store)
        options: dict[str, Any] = {
            "listen": listen,
            "retry_failed": retry_failed,
            "reread": reread,
            "allow_removals": allow_removals,
        }
        settings = {"inputs": [source.name for source in selection.inputs], "out": output_url, **options}
        with (
            open_session(store, workers, scheduler, client) as (runner, store_url),
            start_run(Store(store_url), "classify", settings) as run,
        ):
            if runner.client is not None:
                _check_worker_access(runner.client, selection)
            contents = resolve_contents(
                run.writer.store,
                requested_models,
                segments=segments,
                utterances=utterances,
                keep=keep if store else "none",
            )
            if listen and contents.segments:
                raise UsageError("--listen cannot be used on a store that has segments")
            # The store may enable interval tables that the arguments do not request.
            if output_url and contents.interval_schemas:
                output.check_outputs(output_url, selection, store, contents.interval_schemas)
            plan = ClassifyPlan(run.writer, selection, contents, **options)
            settings |= contents.to_settings()  # in place, so that the run's record includes them

            with run.time_stage("scan"):
                scan_result = scan_inputs(runner, run.writer, selection, allow_removals=allow_removals)
            run.writer.save_contents(contents)
            run.mark_scanned()
            with run.time_stage("classify"):
                shards, summary = update_store(runner, run, plan, scan_result)
            with run.time_stage("write"):
                if output_url:
                    output.write_tables(plan, shards, output_url, summary)
                tables = [] if output_url or store else output.collect_tables(plan, shards)
            if summary["shortfall"]:
                run.record["error"] = "; ".join(summary["shortfall"])
    return Classification(summary | {"seconds": run.record["timings"]["total"]}, *tables)


def validate_arguments(*, out: Path | None, segments: bool, listen: float | None, keep: str | None) -> None:
    """Raise `UsageError` if these arguments of `classify` are invalid, without reading any input."""
    if out is not None:
        check_suffix(os.fspath(out))
        storage.check_writable(storage.to_absolute_uri(out))
    if listen is not None and segments:
        raise UsageError(
            "--listen cannot be combined with --segments or --utterances, which require the whole recording"
        )
    if listen is not None and not MIN_LISTEN_S <= listen <= MAX_LISTEN_S:
        raise UsageError(
            f"--listen must be from {MIN_LISTEN_S:g} to {MAX_LISTEN_S:g} seconds, not {listen:g}"
        )
    if keep is not None and keep not in KEEP_CHOICES:
        raise UsageError(f"unknown keep {keep!r}; {suggest_choice(keep, KEEP_CHOICES)}")


def _resolve_inputs(inputs: Path | Sequence[Path], from_list: Path | Sequence[Path]) -> InputSelection:
    input_names = [os.fspath(name) for name in _to_sequence(inputs)]
    list_names = [os.fspath(name) for name in _to_sequence(from_list)]
    if not input_names and not list_names:
        raise UsageError("at least one input, or a list with --from-list, is required")
    return InputSelection(resolve_inputs(input_names, list_names))


def _check_worker_access(client: "Client", selection: InputSelection) -> None:
    from earsift.cluster.preflight import check_workers  # a local run skips this import

    check_workers(
        client, "cannot reach an input", check_inputs_accessible, selection.inputs[:_MAX_PREFLIGHT_INPUTS]
    )


def _to_sequence(value: Any) -> Sequence[Any]:
    return [value] if isinstance(value, str | os.PathLike | Model) else value
