"""Building archives of every supported format with third-party writers, and reading them with earsift.

A split is a part of an archive that one task reads.
"""

import bz2
import gzip
import io
import lzma
import tarfile
import warnings
import zipfile
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

from earsift.sources.archives.splits import WHOLE_ARCHIVE, read_split
from earsift.sources.member import ArchiveFailure


def build_tar(members, tar_format=tarfile.PAX_FORMAT):
    """Return a tar file of `members`, which are (name, bytes) pairs."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tar_format) as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


class UnseekableBuffer(io.BytesIO):
    """A buffer that makes `zipfile` write a data descriptor after each member."""

    def seek(self, *_):
        raise OSError


def build_zip(members, method=zipfile.ZIP_STORED, buffer_type=io.BytesIO, zip64=False):
    """Return a zip file of `members`, which are (name, bytes) pairs and may repeat a name."""
    file = buffer_type()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(file, "w", method) as archive:
        for name, content in members:
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(content)
    return file.getvalue()


def build_warc(members, gzip=False, headers=(), status="200 OK"):
    """Return a WARC file with one HTTP response for each of `members`, which are (URL, body) pairs."""
    file = io.BytesIO()
    writer = WARCWriter(file, gzip=gzip)
    writer.write_record(writer.create_warcinfo_record("test", {}))
    for url, body in members:
        http_headers = StatusAndHeaders(status, list(headers), protocol="HTTP/1.1")
        record = writer.create_warc_record(
            url, "response", io.BytesIO(body), len(body), http_headers=http_headers
        )
        writer.write_record(record)
    return file.getvalue()


def build_parquet(columns, **options):
    """Return a Parquet file of `columns`, written with the `options` of `pq.write_table`."""
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


def build_arrow(columns, open_writer=pa.ipc.new_stream):
    """Return Arrow IPC data of `columns`, with one row in each record batch."""
    table = pa.table(columns)
    file = io.BytesIO()
    with open_writer(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return file.getvalue()


def compress_zstd(data):
    return pa.compress(data, codec="zstd", asbytes=True)


def _make_solid_builder(compress, build):
    return lambda members: compress(build(members))


SEEKABLE_BUILDERS = {
    "a.tar": build_tar,
    "gnu.tar": partial(build_tar, tar_format=tarfile.GNU_FORMAT),
    "stored.zip": build_zip,
    "deflated.zip": partial(build_zip, method=zipfile.ZIP_DEFLATED),
    "bzip2.zip": partial(build_zip, method=zipfile.ZIP_BZIP2),
    "lzma.zip": partial(build_zip, method=zipfile.ZIP_LZMA),
    "zip64.zip": partial(build_zip, zip64=True),
    "piped.zip": partial(build_zip, buffer_type=UnseekableBuffer),
    "piped64.zip": partial(build_zip, method=zipfile.ZIP_DEFLATED, buffer_type=UnseekableBuffer, zip64=True),
    "a.warc": build_warc,
    "records.warc.gz": partial(build_warc, gzip=True),
}
SOLID_BUILDERS = {
    "a.tar.gz": _make_solid_builder(gzip.compress, build_tar),
    "a.tar.bz2": _make_solid_builder(partial(bz2.compress, compresslevel=1), build_tar),
    "a.tar.xz": _make_solid_builder(partial(lzma.compress, preset=0), build_tar),
    "a.tar.zst": _make_solid_builder(compress_zstd, build_tar),
    "whole.warc.gz": _make_solid_builder(gzip.compress, build_warc),
}
ARCHIVE_BUILDERS = SEEKABLE_BUILDERS | SOLID_BUILDERS


def read_content(member):
    """Return the data of `member` as bytes, or None if it has none."""
    if member.data is None or isinstance(member.data, bytes):
        return member.data
    member.data.seek(0)
    return member.data.read()


def read_archive(uri, archive_splits=(WHOLE_ARCHIVE,)):
    """Return the (member, bytes) pairs and the error messages in the `archive_splits` of `uri`."""
    members = []
    errors = []
    for split in archive_splits:
        for item in read_split(str(uri), split, ""):
            if isinstance(item, ArchiveFailure):
                errors.append(item.reason)
            else:
                members.append((item, read_content(item)))
    return members, errors
