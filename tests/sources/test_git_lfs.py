"""Git LFS pointer files, as standalone files and as archive members."""

import pytest

import earsift
from tests.sources.archive_builders import build_tar, build_zip


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_pointers_get_rows_that_name_git_lfs(newline, write_input, tmp_path, caplog):
    lines = ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{'07' * 32}", "size 1200", ""]
    pointer = newline.join(lines).encode()
    names = ["a.flac", "b.tar.gz", "c.parquet", "d.zip", "no-extension"]
    members = [(name, pointer) for name in [*names, "cover.jpg", "a.json"]]
    for name, content in [*members, ("outer.tar", build_tar(members)), ("outer.zip", build_zip(members))]:
        write_input(name, content)
    rows = earsift.classify(tmp_path, workers=1).rows.to_pylist()
    assert sorted(row["member"] or row["uri"].rpartition("/")[2] for row in rows) == sorted(names * 3)
    assert all(row["status"] == "undecodable" and "Git LFS" in row["error"] for row in rows)
    assert "Git LFS" in caplog.text
