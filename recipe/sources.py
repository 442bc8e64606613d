"""The sources of `sources.toml`, and the rules that label their files."""

import csv
import io
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

KINDS_BY_LABEL = {
    "speech": ("read speech", "words", "dialogue"),
    "music": ("singing", "song", "instrument", "instrumental"),
    "other": ("human", "animal", "machine", "ambience", "object", "alert"),
}
SPLITS = ("train", "validation")
COMMON_VOICE_GENDERS = {
    "female": "female",
    "female_feminine": "female",
    "male": "male",
    "male_masculine": "male",
}


@dataclass(frozen=True)
class Rule:
    """The labels of the files whose path matches `pattern`. The first matching rule applies.

    The field names are the keys of a `[[SOURCE.rules]]` table.
    """

    pattern: str  # a case-insensitive regular expression
    label: str
    kind: str
    group: str = ""  # a speaker or piece; `\1` is the first capture. If empty, the source is one group
    gender: str = ""
    speakers: tuple[str, ...] = ()  # Common Voice tables with groups and genders; only their files match
    minutes: float = 60  # maximum duration for the rule
    group_minutes: float = 60  # maximum duration for each group
    mix: bool = False  # whether a group's files are stems, to be summed instead of concatenated
    licence: str = ""  # overrides the source's
    credit: str = ""  # in addition to the source's

    def __post_init__(self) -> None:
        if self.kind not in KINDS_BY_LABEL.get(self.label, ()):
            raise ValueError(f"invalid kind {self.kind!r} for label {self.label!r}")


@dataclass(frozen=True)
class Source:
    """A GitHub repository or Debian package at a pinned version.

    The field names other than `name` are the keys of a `[SOURCE]` table.
    """

    name: str
    version: str  # a commit hash or a Debian version
    licence: str
    stated_in: str  # where the source states its license
    credit: str
    split: str
    files: int  # the expected number of matching files, which detects an incomplete download
    rules: tuple[Rule, ...]
    github: str = ""
    debian: str = ""
    vocode: float = 0  # the fraction of "speech" and "other" clips that also get vocoded variants

    def __post_init__(self) -> None:
        if bool(self.github) == bool(self.debian):
            raise ValueError(f"{self.name}: exactly one of `github` and `debian` is required")
        if self.split not in SPLITS:
            raise ValueError(f"{self.name}: `split` must be 'train' or 'validation', got {self.split!r}")


@dataclass(frozen=True, order=True)
class Group:
    """A speaker or piece within a source. `gender` is empty if unknown."""

    name: str
    gender: str


type FileReader = Callable[[str], bytes]
type FileSelection = dict[Rule, dict[Group, list[str]]]


def load_sources(path: Path) -> list[Source]:
    """Parse the TOML file at `path`."""
    sources = []
    for name, source_fields in tomllib.loads(path.read_text("utf-8")).items():
        rules = []
        for rule_fields in source_fields.pop("rules"):
            speaker_tables = tuple(rule_fields.pop("speakers", ()))
            rules.append(Rule(speakers=speaker_tables, **rule_fields))
        sources.append(Source(name=name, rules=tuple(rules), **source_fields))
    return sources


def parse_speaker_tables(tables: Iterable[bytes]) -> dict[str, Group]:
    """Return the speaker of each file name in Common Voice `tables`.

    The gender is empty for a speaker who declared none, or more than one.
    """
    rows: list[dict[str, str]] = []
    for table in tables:
        rows += csv.DictReader(io.StringIO(table.decode()), delimiter="\t", quoting=csv.QUOTE_NONE)
    declared_genders = defaultdict(set)
    for row in rows:
        if row["gender"]:
            declared_genders[row["client_id"]].add(COMMON_VOICE_GENDERS.get(row["gender"], ""))
    gender_by_client = {
        client_id: genders.pop() for client_id, genders in declared_genders.items() if len(genders) == 1
    }
    return {
        row["path"]: Group(row["client_id"][:12], gender_by_client.get(row["client_id"], "")) for row in rows
    }


def select_files(source: Source, paths: Iterable[str], read_file: FileReader) -> FileSelection:
    """Assign each of `paths` to a group of the first rule of `source` that matches it."""
    speakers_by_rule = {rule: parse_speaker_tables(map(read_file, rule.speakers)) for rule in source.rules}
    selection: FileSelection = {rule: defaultdict(list) for rule in source.rules}
    for path in sorted(paths):
        file_name = path.rpartition("/")[2]
        for rule in source.rules:
            match = re.search(rule.pattern, path, re.IGNORECASE)
            speaker = speakers_by_rule[rule].get(file_name)
            if match and (speaker or not rule.speakers):
                group = speaker or Group(match.expand(rule.group).lower(), rule.gender)
                selection[rule][group].append(path)
                break
    return selection
