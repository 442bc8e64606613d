"""The `run_paper` function, which runs one paper's experiments and writes their tables."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

from earsift import storage
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import Examples
from earsift.commands.dataset.extract import extract_examples
from earsift.commands.outputs import check_output
from earsift.commands.papers import harb_chen_auloge, moreno_rifkin
from earsift.commands.papers.experiment import ExperimentOutput, PaperSettings, ResultTable, TrialRunner
from earsift.commands.session import open_session
from earsift.commands.train import checks
from earsift.errors import UsageError
from earsift.redaction import redact, redact_all
from earsift.settings import parse_settings, suggest_choice
from earsift.sources.labels import LabelTable, read_labels
from earsift.storage.overwrite import OutputRecognizer, match_prefix

if TYPE_CHECKING:
    from distributed import Client

type Experiment = Callable[[LabelTable, Examples, TrialRunner[Any]], ExperimentOutput]


class Paper(NamedTuple):
    """A paper's title, settings, experiments and figures."""

    title: str
    settings_class: type[PaperSettings]
    experiments: dict[str, Experiment]  # by label table name
    figure_recognizers: dict[str, OutputRecognizer]  # by the name of the file that an experiment writes


PAPERS = {
    "fisher": Paper(
        moreno_rifkin.TITLE,
        moreno_rifkin.MorenoSettings,
        experiments={"content": moreno_rifkin.run_content_experiment},
        figure_recognizers={moreno_rifkin.HISTOGRAM_FILE_NAME: moreno_rifkin.is_duration_histogram},
    ),
    "experts": Paper(
        harb_chen_auloge.TITLE,
        harb_chen_auloge.HarbSettings,
        experiments={
            "gender": harb_chen_auloge.run_gender_experiment,
            "genre": harb_chen_auloge.run_genre_experiment,
        },
        figure_recognizers={},
    ),
}

_RESULTS_FILE_NAME = "results.json"
_TABLES_FILE_NAME = "tables.md"
_RELATIVE_COST = 20  # the approximate CPU time of the trials, as a multiple of the decoding time
# Identifies an earlier tables.md, so rewording it would prevent overwriting one.
_LEGEND = (
    "Columns marked *published* are the paper's figures, measured on other data. "
    "Brackets hold standard deviations over folds or repeats."
)


def run_paper(
    paper: str,
    tables: Mapping[str, str | os.PathLike[str]],
    *,
    out: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    store: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    client: "Client | None" = None,
) -> dict[str, Any]:
    """Run the experiments of a paper on labeled audio, and write their results.

    Each trial (one fold or repeat with one combination of parameters) is checkpointed in `out`, so an
    interrupted run resumes with the remaining trials.

    Parameters
    ----------
    paper : {"fisher", "experts"}
        "fisher" is Moreno and Rifkin (2000), and "experts" is Harb, Chen and Auloge (2004).
    tables : mapping of str to path-like
        Label tables by experiment: "content" for "fisher"; "gender", "genre" or both for "experts".
    out : path-like
        Directory or URL for `tables.md`, `results.json`, `trials/` and, for "fisher", `durations.png`.
    settings : mapping of str to object, optional
        Overrides of the paper's settings. Both papers accept `where` and `seed`. "fisher" also accepts
        `folds`, `components`, `fisher_components`, `frames`, `passes`, `capacities`, `widths`, `scalings` and
        `recordings`. "experts" also accepts `repeats`, `units` and `epochs`.
    store : path-like, optional
        Store in which decoded frames are cached between runs. By default they are discarded.
    workers : int, optional
        Number of local worker processes. 1 runs the trials in the calling process.
    scheduler : str, optional
        Address of a Dask scheduler to use instead of local workers.
    client : distributed.Client, optional
        Existing Dask client to use instead of local workers.

    Returns
    -------
    dict
        `paper`; `out`, as an absolute path or URL; `trials`, with the counts `computed` and `reused`; and
        `tables`, a list of dicts with `title`, `columns`, `rows` and `note`.

    Raises
    ------
    UsageError
        If the paper, a table name or a setting is invalid, if a label has too few groups or frames, or if an
        output would overwrite a file that earsift did not write.

    Examples
    --------
    >>> settings = {"repeats": 1, "units": 8, "epochs": 1}
    >>> summary = run_paper("experts", {"genre": "labels.csv"}, out="experts", settings=settings, workers=1)
    >>> summary["trials"]
    {'computed': 3, 'reused': 0}
    >>> summary["tables"][0]["columns"]
    ['genre', '1 expert', '2 experts', '3 experts']
    """
    paper_settings = resolve_paper_settings(paper, tables, settings)
    definition = PAPERS[paper]
    output_directory = storage.to_absolute_uri(out)
    label_tables = {
        name: read_labels(tables[name], paper_settings.where)
        for name in definition.experiments
        if name in tables
    }
    for label_table in label_tables.values():
        checks.check_labels(label_table)
    for file_name, is_earsift_output in _create_output_recognizers(definition).items():
        url = storage.join(output_directory, file_name)
        check_output(url, is_earsift_output, inputs=tables.values(), store=store)

    result_tables: list[ResultTable] = []
    trial_results = {}
    skipped_rows = {}
    with open_session(store, workers, scheduler, client) as (runner, store_url):
        context = TaskContext(runner, store_url, paper_settings.seed)
        trial_runner = TrialRunner(context, output_directory, paper_settings)
        for name, label_table in label_tables.items():
            examples, skipped_rows[name] = extract_examples(
                label_table, context, relative_cost=_RELATIVE_COST
            )
            checks.check_usable_examples(examples, skipped_rows[name])
            output = definition.experiments[name](label_table, examples, trial_runner)
            result_tables += output.tables
            trial_results[name] = output.results

    summary = {
        "paper": paper,
        "out": output_directory,
        "trials": {"computed": trial_runner.computed_count, "reused": trial_runner.reused_count},
        "tables": [asdict(table) for table in result_tables],
    }
    # `measured` holds the raw trial results, and `left_out` the skipped rows, both by label table name.
    details = {"settings": asdict(paper_settings), "measured": trial_results, "left_out": skipped_rows}
    results_json = storage.serialize_json(redact_all(summary | details))
    storage.write_bytes(storage.join(output_directory, _RESULTS_FILE_NAME), results_json)
    page = "\n\n".join([_format_page_header(definition), *(table.to_markdown() for table in result_tables)])
    storage.write_bytes(storage.join(output_directory, _TABLES_FILE_NAME), redact(page).encode() + b"\n")
    return redact_all(summary)


def _format_page_header(paper: Paper) -> str:
    return f"# {paper.title}\n\n{_LEGEND}"


def _create_output_recognizers(paper: Paper) -> dict[str, OutputRecognizer]:
    """Return, for each file that `paper` writes, a recognizer of either paper's earlier output."""
    return {
        _RESULTS_FILE_NAME: match_prefix(*(f'{{\n "paper": "{name}",\n "out": ' for name in PAPERS)),
        _TABLES_FILE_NAME: match_prefix(*map(_format_page_header, PAPERS.values())),
        **paper.figure_recognizers,
    }


def resolve_paper_settings(
    paper: str, tables: Collection[str], settings: Mapping[str, Any] | None
) -> PaperSettings:
    """Validate the arguments of `run_paper` without reading any file, and return the parsed `settings`."""
    if paper not in PAPERS:
        raise UsageError(f"unknown paper {paper!r}; {suggest_choice(paper, PAPERS)}")
    valid_names = PAPERS[paper].experiments
    if not tables:
        raise UsageError(f"the {paper} paper needs a label table, named {' or '.join(valid_names)}")
    for name in tables:
        if name not in valid_names:
            raise UsageError(f"the {paper} paper has no table {name!r}; {suggest_choice(name, valid_names)}")
    return parse_settings(PAPERS[paper].settings_class, settings or {}, "paper settings")
