"""The order of preference among duplicates, shared by `dedup` and `export --unique`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

# A duplicate contains at least this fraction of the kept recording, so an advert in a program is not one.
MIN_KEPT_FRACTION = 0.5
FULLY_DECODED_RANK = 2  # the completeness rank of a fully decoded recording; see `rank_statuses`

_LOSSLESS_CODECS = ("pcm_", "flac", "alac", "wavpack", "ape", "tta", "tak", "mlp", "truehd", "wmalossless")
_COMPANDED_CODECS = ("pcm_mulaw", "pcm_alaw")
_NARROWBAND_RATIO = 0.7  # a bandwidth below this fraction of another is audibly worse
_TELEPHONE_BANDWIDTH_HZ = 5000  # as measured, with the filter's transition band
_EQUAL_BANDWIDTH_RATIO = 0.9
_NON_SILENT_TOLERANCE_S = 0.6  # the silence detector extends each sound by 0.25 s at both ends
_MAX_CODEC_PADDING_S = 0.5  # codecs pad by up to a third of a second


class Quality(NamedTuple):
    """The properties by which duplicate recordings are ranked."""

    grade: int  # the completeness rank: 2 if fully decoded, 1 if partly, 0 if not at all
    bandwidth_hz: int
    is_lossless: bool
    duration_s: float
    sounding_s: float  # the duration without silence
    has_text: bool
    bytes_per_second: float

    @classmethod
    def from_row(cls, row: Mapping[str, Any], sounding_s: float, *, has_text: bool = False) -> Quality:
        """Build from a `row` with `grade`, `bandwidth_hz`, `codec`, `duration_s` and `bytes`."""
        codec = row["codec"] or ""
        duration_s = row["duration_s"] or 0.0
        return cls(
            grade=row["grade"],
            bandwidth_hz=row["bandwidth_hz"] or 0,
            is_lossless=codec.startswith(_LOSSLESS_CODECS) and codec not in _COMPANDED_CODECS,
            duration_s=duration_s,
            sounding_s=sounding_s,
            has_text=has_text,
            bytes_per_second=(row["bytes"] or 0) / duration_s if duration_s else 0.0,
        )

    @property
    def lossless_sounding_fraction(self) -> float:
        """The non-silent fraction of the duration, or 0 if lossy.

        It ranks lossless recordings before `bytes_per_second` does, which mostly reflects their codec.
        """
        return self.sounding_s / self.duration_s if self.is_lossless and self.duration_s else 0.0

    def can_replace(self, other: Quality) -> bool:
        """Return whether the quality permits keeping this recording and dropping `other`.

        A lossy recording replaces a lossless one only if that is a telephone-band version of it. The lossy
        one must be no longer, because added sound may be the cause of its wider bandwidth.
        """
        if self.grade < other.grade:
            return False
        if self.is_lossless or not other.is_lossless:
            return True
        is_wider = other.bandwidth_hz <= min(_TELEPHONE_BANDWIDTH_HZ, _NARROWBAND_RATIO * self.bandwidth_hz)
        return is_wider and self.duration_s <= other.duration_s + _MAX_CODEC_PADDING_S


class _Criterion(NamedTuple):
    attribute: str  # of Quality; higher is better
    get_tie_threshold: Callable[[float], float] = lambda best: best  # the lowest value that ties with `best`


_CRITERIA = (
    _Criterion("grade"),
    _Criterion("bandwidth_hz", lambda best: _NARROWBAND_RATIO * best),
    _Criterion("is_lossless"),
    _Criterion("sounding_s", lambda best: best - _NON_SILENT_TOLERANCE_S),
    _Criterion("has_text"),
    _Criterion("bandwidth_hz", lambda best: _EQUAL_BANDWIDTH_RATIO * best),
    _Criterion("lossless_sounding_fraction", lambda best: 0.99 * best),
    _Criterion("bytes_per_second"),
)


def rank_by_quality[T](items: Iterable[T], get_quality: Callable[[T], Quality]) -> list[T]:
    """Sort `items` best first. Each criterion breaks the ties of the previous one; the sort is stable."""
    tiers = [[(get_quality(item), item) for item in items]]
    for criterion in _CRITERIA:
        tiers = [subtier for tier in tiers for subtier in _split_tier(tier, criterion)]
    return [item for tier in tiers for _, item in tier]


def _split_tier[T](tier: list[tuple[Quality, T]], criterion: _Criterion) -> Iterator[list[tuple[Quality, T]]]:
    subtier: list[tuple[Quality, T]] = []
    threshold = 0.0
    for entry in sorted(tier, key=lambda entry: getattr(entry[0], criterion.attribute), reverse=True):
        value = getattr(entry[0], criterion.attribute)
        if subtier and value < threshold:
            yield subtier
            subtier = []
        if not subtier:
            threshold = criterion.get_tie_threshold(value)
        subtier.append(entry)
    yield subtier
