"""Decoding the transfer and content encodings of an HTTP response in a WARC record.

Some crawlers store the decoded body under the original headers, so a declared encoding is decoded only if the
start of the body matches it.

warcio's `content_stream` is not used: it does not bound the output of a decompression step, does not report
truncation, and returns Zstandard bodies and stacked transfer encodings undecoded.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from earsift.sources.compression import (
    CORRUPT_STREAM_ERROR,
    GZIP_MAGIC,
    GZIP_WBITS,
    RAW_DEFLATE_WBITS,
    TRUNCATED_STREAM_ERROR,
    ZSTD_MAGIC,
    decompress_stream,
    decompress_zstd,
)
from earsift.storage.streams import BLOCK_BYTES, CorruptDataError, check_compression_ratio

type _BodyDecoder = Callable[[Iterator[bytes]], Iterator[bytes]]

# The line break after the previous chunk, the hexadecimal size, and optional chunk extensions.
_CHUNK_HEADER = re.compile(rb"(?:\r?\n)?([0-9A-Fa-f]{1,15})[ \t]*(?:;[^\n]{0,200})?\r?\n")
_MAX_CHUNK_HEADER_BYTES = 256
_CONTENT_RANGE = re.compile(r"(\d{1,18})-(\d{1,18})/(\d{1,18})")
_PROBE_BYTES = 1 << 16
_MAX_PROBE_OUTPUT_BYTES = 4 * BLOCK_BYTES


def describe_partial_content(http_headers: Any) -> str | None:
    """Return an error message if `http_headers` belong to a 206 response that omits part of the file."""
    if http_headers.get_statuscode() != "206":
        return None
    message = "the HTTP 206 response contains only part of the file"
    content_range = _CONTENT_RANGE.search(http_headers.get_header("Content-Range", ""))
    if not content_range:
        return message
    first_byte, last_byte, file_size = map(int, content_range.groups())
    if first_byte == 0 and last_byte + 1 >= file_size:
        return None
    return f"{message} (bytes {content_range[0]})"


def decode_body(http_headers: Any, source: Iterator[bytes], stored_size: int) -> Iterator[bytes]:
    """Yield the decoded blocks of a response body, of which `source` has `stored_size` bytes.

    The iterator raises after the last valid block if the body is truncated, corrupt or expands too much.
    """
    content_encoding = http_headers.get_header("Content-Encoding", "")
    transfer_encoding = http_headers.get_header("Transfer-Encoding", "")
    encodings = re.findall(r"[\w-]+", f"{content_encoding},{transfer_encoding}".lower())
    body = source
    for encoding in reversed(encodings):
        head, body = _peek_head(body)
        if decode := _select_decoder(encoding, head):
            body = decode(body)
    yield from check_compression_ratio(body, lambda: stored_size)

    content_length = http_headers.get_header("Content-Length", "")
    is_unencoded = set(encodings) <= {"identity"}
    if is_unencoded and re.fullmatch(r"[0-9]{1,18}", content_length) and stored_size < int(content_length):
        raise CorruptDataError(f"the response body is truncated: {stored_size} of {content_length} bytes")


def _peek_head(source: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return the start of `source`, and an iterator that reproduces all its blocks and any error."""
    head = b""
    try:
        while len(head) < _PROBE_BYTES and (block := next(source, b"")):
            head += block
    except CorruptDataError as error:
        source = _raise_on_iteration(error)
    return head, chain([head] if head else [], source)


def _raise_on_iteration(error: CorruptDataError) -> Iterator[bytes]:
    yield from ()
    raise error


def _select_decoder(encoding: str, head: bytes) -> _BodyDecoder | None:
    """Return the decoder for `encoding`, or None if it is unknown or `head` is not in that encoding."""
    if encoding == "chunked":
        return _decode_chunked if _CHUNK_HEADER.match(head) else None
    if encoding in ("gzip", "x-gzip"):
        return partial(_decompress_deflate, wbits=GZIP_WBITS) if head.startswith(GZIP_MAGIC) else None
    if encoding == "zstd":
        return decompress_zstd if head.startswith(ZSTD_MAGIC) else None
    # The remaining encodings have no magic bytes. Servers send "deflate" with or without the zlib wrapper.
    candidates: dict[str, list[_BodyDecoder]] = {
        "deflate": [
            partial(_decompress_deflate, wbits=zlib.MAX_WBITS),
            partial(_decompress_deflate, wbits=RAW_DEFLATE_WBITS),
        ],
        "br": [_decompress_brotli],
    }
    return next((decode for decode in candidates.get(encoding, []) if _can_decode(decode, head)), None)


def _can_decode(decode: _BodyDecoder, head: bytes) -> bool:
    """Return whether `decode` produces plausible output from `head`, and fails only for lack of input."""
    is_input_exhausted = False

    def iter_input() -> Iterator[bytes]:
        nonlocal is_input_exhausted
        yield head
        is_input_exhausted = True

    output_size = 0
    try:
        for block in decode(iter_input()):
            output_size += len(block)
            if output_size > _MAX_PROBE_OUTPUT_BYTES:
                break
    except CorruptDataError:
        return is_input_exhausted and output_size > 0
    # Arbitrary bytes can start with a short valid stream by chance.
    return output_size >= len(head) // 2


def _decompress_deflate(source: Iterator[bytes], wbits: int) -> Iterator[bytes]:
    return decompress_stream(source, zlib.decompressobj(wbits))


def _decompress_brotli(source: Iterator[bytes]) -> Iterator[bytes]:
    import brotlicffi

    decompressor = brotlicffi.Decompressor()
    block = b""
    while not decompressor.is_finished():
        data = b""
        if not block and decompressor.can_accept_more_data():
            data = next(source, b"")
            if not data:
                raise CorruptDataError(TRUNCATED_STREAM_ERROR)
        try:
            block = decompressor.process(data, output_buffer_limit=BLOCK_BYTES)
        except brotlicffi.error:
            raise CorruptDataError(CORRUPT_STREAM_ERROR) from None
        if block:
            yield block


def _decode_chunked(source: Iterator[bytes]) -> Iterator[bytes]:
    buffer = b""
    offset = 0
    remaining_bytes = 0  # of the current chunk
    while True:
        if remaining_bytes and offset < len(buffer):
            data = buffer[offset : offset + remaining_bytes]
            offset += len(data)
            remaining_bytes -= len(data)
            yield data
        elif not remaining_bytes and (header := _CHUNK_HEADER.match(buffer, offset)):
            offset = header.end()
            remaining_bytes = int(header[1], 16)
            if not remaining_bytes:  # an empty chunk terminates the body
                return
        elif len(buffer) - offset < _MAX_CHUNK_HEADER_BYTES and (block := next(source, b"")):
            buffer = buffer[offset:] + block
            offset = 0
        else:
            raise CorruptDataError("the chunked response body is truncated before its final chunk")
