"""Transcoding of recordings through MP3 at 8 kbit/s, for Table 1 of Harb, Chen and Auloge."""

from collections.abc import Iterable, Iterator, Sequence

from earsift import storage
from earsift.arrays import FloatArray
from earsift.audio.decode.encode import ClipWriter
from earsift.audio.decode.recording import decode_to_mono
from earsift.audio.features.frame_block import FrameBlock
from earsift.audio.features.frames import FRAME_SETTINGS
from earsift.audio.features.streaming import group_into_frame_blocks, stream_frames
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import Examples
from earsift.commands.papers.experiment import get_content_key
from earsift.errors import EarsiftError
from earsift.models.schema import compute_hash
from earsift.sources.fetch import RecordingKey, fetch_members
from earsift.sources.labels import LabelTable
from earsift.store.blobs import write_frames
from earsift.store.frame_cache import count_frame_blocks

MP3_BIT_RATE = 8000
_MP3_SAMPLE_RATE = 8000  # the sample rate that encoders use at this bit rate


def transcode_partitions(table: LabelTable, examples: Examples, context: TaskContext) -> tuple[str, ...]:
    """Write the frames of the usable `examples` after MP3 transcoding, and return the partition URLs.

    Partitions from an earlier run are reused.
    """
    key_columns = [table.rows[name].to_pylist() for name in ("uri", "member", "occurrence")]
    recording_keys = list(zip(*key_columns, strict=True))
    source_by_output_url = {}
    for source_url in examples.partitions:
        cache_key = compute_hash((get_content_key(source_url), examples.is_usable))
        source_by_output_url[context.get_cache_url("low-rate", f"{cache_key}.parquet")] = source_url
    cached_urls = context.read_cached_files(list(source_by_output_url), count_frame_blocks)
    pending_partitions = [
        (output_url, source_url)
        for output_url, source_url in source_by_output_url.items()
        if output_url not in cached_urls
    ]
    context.map_tasks(
        "compressing", _transcode_partition, pending_partitions, examples, recording_keys, table.signed_urls
    )
    # A partition without usable examples is not written.
    return tuple(url for url in source_by_output_url if storage.exists(url))


def _transcode_partition(
    partition_urls: tuple[str, str],
    examples: Examples,
    recording_keys: Sequence[RecordingKey],
    download_urls: dict[str, str],
) -> None:
    output_url, source_url = partition_urls
    example_indices = sorted({example_index for example_index, _ in examples.read_blocks(source_url)})
    write_frames(output_url, _transcode_recordings(example_indices, recording_keys, download_urls))


def _transcode_recordings(
    example_indices: Sequence[int], recording_keys: Sequence[RecordingKey], download_urls: dict[str, str]
) -> Iterator[FrameBlock]:
    for position, member in fetch_members(
        [recording_keys[index] for index in example_indices], download_urls
    ):
        if member.data is None:
            raise EarsiftError(f"cannot read {member.name!r} for transcoding: {member.error}")
        # Decoding in this process is safe, because the supervised decoder has accepted these recordings.
        mp3_data = encode_mp3(decode_to_mono(member.data, member.name))
        transcoded_blocks = decode_to_mono(mp3_data, member.name)
        for block_index, frames in enumerate(group_into_frame_blocks(stream_frames(transcoded_blocks))):
            yield FrameBlock(str(example_indices[position]), member.version, block_index, frames)


def encode_mp3(sample_blocks: Iterable[FloatArray]) -> bytes:
    """Encode blocks of 16 kHz mono samples as an MP3 file at `MP3_BIT_RATE`."""
    writer = ClipWriter("mp3", _MP3_SAMPLE_RATE, bit_rate=MP3_BIT_RATE)
    for block in sample_blocks:
        writer.add(block[None], FRAME_SETTINGS.sample_rate)
    return writer.finish()
