"""`export --unique` loses no sound or text that exists nowhere else in the export.

Twins are files with the same bytes. A cut is a time interval of a recording, listed in the `cuts` table. A
row replaces another if the export omits the other as its duplicate.
"""

import json
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import pytest

import earsift
from tests.dedup.audio_samples import apply_telephone_filter, load_excerpt, make_silence, write_audio
from tests.support import read_rows_by_name, write_tar

SECTION_S = 4
N_SECTIONS = 14


def build_store(directory, *, run_dedup=True, **options):
    earsift.classify(
        directory / "crawl", store=directory / "store", workers=1, allow_removals=True, **options
    )
    if run_dedup:
        earsift.dedup(directory / "store", workers=1)


def write_crawl(directory, recordings):
    for name, audio in recordings.items():
        write_audio(directory / "crawl" / name, audio)


def export_unique(directory, **options):
    out = directory / "rows.parquet"
    out.unlink(missing_ok=True)
    earsift.export(directory / "store", out=out, unique=True, **options)
    return pq.read_table(out).to_pylist()


def get_name(row):
    return row["member"] or Path(row["uri"]).name


def export_names(directory, **options):
    return sorted(map(get_name, export_unique(directory, **options)))


def write_cuts(directory, cuts):
    recordings = read_rows_by_name(directory / "store")
    lines = [f"{recordings[name]['id']},{start_s},{end_s},{text}" for name, start_s, end_s, text in cuts]
    (directory / "cuts.csv").write_text("\n".join(["id,start_s,end_s,text", *lines]))
    return directory / "cuts.csv"


def test_filtered_out_recording_replaces_nothing(tmp_path):
    speech = load_excerpt("speech", 0, 30)
    halves = {"first.wav": load_excerpt("speech", 0, 16), "second.wav": load_excerpt("speech", 14, 30)}
    write_crawl(tmp_path, halves | {"whole.wav": speech, "first-copy.ogg": halves["first.wav"]})
    build_store(tmp_path)
    assert export_names(tmp_path) == ["whole.wav"]
    assert export_names(tmp_path, where="uri not like '%whole.wav'") == ["first.wav", "second.wav"]


@pytest.mark.parametrize("speech_s", [1.5, 8])
def test_calls_with_shared_hold_music_are_kept(tmp_path, speech_s):
    hold_music = load_excerpt("music", 0, 25)
    calls = {
        f"call-{index}.wav": np.r_[hold_music, load_excerpt("speech", 25 * index, 25 * index + speech_s)]
        for index in range(3)
    }
    write_crawl(tmp_path, calls)
    build_store(tmp_path, utterances=True)
    assert export_names(tmp_path) == list(calls)
    assert set(export_names(tmp_path, utterances=True)) == set(calls)


def test_repeated_advert_is_exported_once(tmp_path):
    pause = make_silence(2)
    advert = load_excerpt("speech", 0, 5)
    advert_starts = {}
    for index in range(3):
        speech = load_excerpt("speech", 20 + 15 * index, 32 + 15 * index)
        before, after = np.split(speech, [len(speech) * (index + 1) // 4])
        write_audio(tmp_path / f"crawl/{index}.wav", np.r_[before, pause, advert, pause, after])
        # `before` is `index + 1` quarters of the 12 s of speech, and the pause lasts 2 s.
        advert_starts[f"{index}.wav"] = 3 * (index + 1) + 2
    build_store(tmp_path, utterances=True)

    def is_advert(row):
        return 0 < (row["start_s"] + row["end_s"]) / 2 - advert_starts[get_name(row)] < 5

    rows = export_unique(tmp_path, utterances=True)
    assert len({get_name(row) for row in rows if is_advert(row)}) == 1
    all_rows = earsift.utterances(tmp_path / "store").compute().assign(member=None).to_dict("records")
    assert sum(not is_advert(row) for row in rows) == sum(not is_advert(row) for row in all_rows)

    cuts = [(name, start_s, start_s + 5, "buy") for name, start_s in advert_starts.items()]
    cuts += [(name, 0, 3, "") for name in advert_starts]
    rows = export_unique(tmp_path, cuts=write_cuts(tmp_path, cuts))
    assert Counter(row["text"] for row in rows) == {"buy": 1, None: 3}


def test_lossless_original_is_kept(tmp_path):
    speech = load_excerpt("speech", 0, 12)
    recordings = {
        "original.flac": speech,
        "padded.mp3": np.r_[make_silence(1), apply_telephone_filter(speech), make_silence(3)],
        "padded.ogg": np.r_[speech, make_silence(5)],
        "with-advert.ogg": np.r_[speech, load_excerpt("speech", 40, 44)],
    }
    write_crawl(tmp_path, recordings)
    build_store(tmp_path)
    assert export_names(tmp_path) == ["original.flac", "with-advert.ogg"]


def test_identical_samples_of_any_length(tmp_path):
    times_s = np.arange(64_000) / 16_000
    clips = {
        f"speech{index}": load_excerpt("speech", 1, 1 + end_s) for index, end_s in enumerate([0.1, 1, 2.5])
    }
    clips |= {f"tone{hz}": 0.1 * np.sin(2 * np.pi * hz * times_s) for hz in (440, 450)}
    write_crawl(tmp_path, {f"{stem}.{suffix}": clips[stem] for stem in clips for suffix in ("wav", "flac")})
    build_store(tmp_path)
    assert [Path(name).stem for name in export_names(tmp_path)] == list(clips)


@pytest.mark.parametrize("run_dedup", [False, True])
def test_transcripts_of_twins_are_kept(tmp_path, run_dedup):
    transcripts = [("first", None), (None, "second"), ("third", "fourth"), ("fifth", "fifth")]
    for index, pair in enumerate(transcripts):
        for twin, text in zip("ab", pair, strict=True):
            write_audio(
                tmp_path / f"crawl/{index}{twin}.wav", load_excerpt("speech", 10 * index, 10 * index + 4)
            )
            if text:
                (tmp_path / f"crawl/{index}{twin}.txt").write_text(text)
    build_store(tmp_path, run_dedup=run_dedup, utterances=True)
    for options in ({}, {"utterances": True}, {"segments": True}):
        texts = {
            get_name(row): json.loads(row["metadata"])["text"] for row in export_unique(tmp_path, **options)
        }
        assert sorted(texts.values()) == ["fifth", "first", "fourth", "second", "third"]


@pytest.fixture
def twins(tmp_path):
    """Return the names of two files with equal bytes. An export keeps the first and omits the second."""
    write_crawl(tmp_path, dict.fromkeys(["a.wav", "b.wav"], load_excerpt("speech", 0, 5)))
    build_store(tmp_path)
    [kept_name] = export_names(tmp_path)
    return kept_name, ({"a.wav", "b.wav"} - {kept_name}).pop()


def test_cuts_of_twins_compare_time_and_text(tmp_path, twins):
    first, second = twins
    distinct_cuts = [
        (first, 0, 2, "one"),
        (first, 1, 2, "one"),
        (second, 0, 2, "two"),
        (second, 0.1, 2.1, "one"),
    ]
    rows = export_unique(tmp_path, cuts=write_cuts(tmp_path, [*distinct_cuts, (second, 0.5, 2, "one")]))
    assert {(get_name(row), row["start_s"], row["end_s"], row["text"]) for row in rows} == set(distinct_cuts)


def test_row_without_balance_value_replaces_nothing(tmp_path, twins):
    ids = [read_rows_by_name(tmp_path / "store")[name]["id"] for name in twins]
    (tmp_path / "cuts.csv").write_text(f"id,start_s,end_s,speaker\n{ids[0]},0,2,\n{ids[1]},0,2,ann\n")
    assert export_names(tmp_path, cuts=tmp_path / "cuts.csv", balance="speaker") == [twins[1]]


def test_stale_dedup_after_kept_twin_is_overwritten(tmp_path, twins, caplog):
    write_audio(tmp_path / "crawl" / twins[0], load_excerpt("music", 0, 6))
    build_store(tmp_path, run_dedup=False)
    assert sorted(row["content"] for row in export_unique(tmp_path)) == ["music", "speech"]
    assert "run dedup" in caplog.text


@pytest.mark.parametrize("format_name", ["webdataset", "audiofolder"])
def test_twin_replaces_member_that_fails_during_export(tmp_path, format_name):
    """The archive keeps its size and modification time, so only reading the member reveals the damage."""
    write_audio(tmp_path / "speech.wav", load_excerpt("speech", 0, 4))
    (tmp_path / "crawl").mkdir()
    for stem in "ab":
        write_tar(tmp_path / f"crawl/{stem}.tar", {f"{stem}.wav": (tmp_path / "speech.wav").read_bytes()})
    build_store(tmp_path, run_dedup=False)
    [kept_row] = export_unique(tmp_path)
    original_stat = os.stat(kept_row["uri"])
    with open(kept_row["uri"], "r+b") as file:
        file.seek(20_000)
        file.write(bytes(1000))
    os.utime(kept_row["uri"], ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    summary = earsift.export(
        tmp_path / "store", out=tmp_path / "out", format=format_name, unique=True, workers=1
    )
    assert (summary["rows"], summary["left_out"], summary["duplicates"]) == (1, 0, 1)


class PlantedRecording(NamedTuple):
    path: Path  # of the file or its archive
    sections: tuple[int, ...]  # indices of the speech sample's consecutive excerpts of SECTION_S seconds
    suffix: str
    text: str | None


def plant_recordings(crawl, rng):
    """Write recordings that share speech sections, with copies, appended adverts and transcripts."""
    planted = {}
    for program in range(6):
        start = int(rng.integers(N_SECTIONS - 4))
        original = tuple(range(start, start + 4))
        variants = [original, original, original[1:], (*original, N_SECTIONS - 1)]
        for index in range(4):
            sections = variants[rng.integers(len(variants))] if index else original
            suffix = rng.choice(["wav", "wav", "flac", "ogg"])
            path = crawl / f"{program}-{index}.{suffix}"
            name = path.name
            excerpts = [load_excerpt("speech", SECTION_S * key, SECTION_S * (key + 1)) for key in sections]
            write_audio(path, np.concatenate(excerpts))
            text = f"program {program}, version {rng.integers(2)}" if rng.random() < 0.3 else None
            if text:
                path.with_suffix(".txt").write_text(text)
            elif rng.random() < 0.3:
                write_tar(path.with_suffix(".tar"), {name: path.read_bytes()})
                path.unlink()
                path = path.with_suffix(".tar")
            planted[name] = PlantedRecording(path, sections, suffix, text)
    return planted


def damage_files(planted, rng):
    """Delete or overwrite some files, and return the names of their recordings."""
    damaged_names = {name for name in planted if rng.random() < 0.25}
    for name in sorted(damaged_names):
        if rng.random() < 0.5:
            planted[name].path.unlink()
        else:
            planted[name].path.write_bytes(rng.bytes(2000))
    return damaged_names


@pytest.mark.parametrize(("seed", "run_dedup"), [(0, True), (1, True), (2, False)])
def test_unique_preserves_sound_and_text(tmp_path, seed, run_dedup):
    rng = np.random.default_rng(seed)
    planted = plant_recordings(tmp_path / "crawl", rng)
    shutil.copytree(tmp_path / "crawl", tmp_path / "backup")
    build_store(tmp_path, run_dedup=run_dedup)
    ids = {name: row["id"] for name, row in read_rows_by_name(tmp_path / "store").items()}
    cuts_path = write_cuts(
        tmp_path,
        [
            (name, SECTION_S * index, SECTION_S * (index + 1), "")
            for name, recording in planted.items()
            for index in range(len(recording.sections))
        ],
    )
    for trial in range(8):
        shutil.copytree(tmp_path / "backup", tmp_path / "crawl", dirs_exist_ok=True)
        damaged_names = damage_files(planted, rng)
        selected_names = {name for name in planted if rng.random() < 0.7}
        where = f"id in {tuple(ids[name] for name in sorted(selected_names))}"
        rows = export_unique(tmp_path, where=where, cuts=cuts_path if trial % 2 else None)
        assert set(map(get_name, rows)) <= selected_names
        rows = [row for row in rows if get_name(row) not in damaged_names]

        intact = [planted[name] for name in selected_names - damaged_names]
        exported = [planted[name] for name in set(map(get_name, rows))]
        exported_sections = set()
        for row in rows:
            sections = planted[get_name(row)].sections
            exported_sections.update([sections[round(row["start_s"] / SECTION_S)]] if trial % 2 else sections)
        assert exported_sections == {section for recording in intact for section in recording.sections}
        assert {recording.text for recording in exported} >= {recording.text for recording in intact} - {None}

        # Without dedup only equal bytes are detected, and each Ogg file has a random serial number.
        duplicate_counts = Counter(
            (recording.sections, recording.text, run_dedup or recording.suffix)
            for recording in exported
            if recording.suffix != "ogg"
        )
        assert max(duplicate_counts.values()) == 1
