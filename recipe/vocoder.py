"""Conversion of speech to singing, rap, whispers and laughter with the WORLD vocoder (Morise et al. 2016)."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter1d

from recipe import beats
from recipe.audio import SAMPLE_RATE, Samples, compute_rms, convert_db_to_gain, decode_audio
from recipe.clips import Clip, create_rng

FRAME_RATE = 100
SCALES = (  # in semitones above the tonic
    (0, 2, 4, 5, 7, 9, 11),  # major
    (0, 2, 3, 5, 7, 8, 10),  # minor
    (0, 2, 4, 7, 9),  # pentatonic
    (0, 1, 4, 5, 7, 8, 11),  # double harmonic
)
_MIN_VOICED_FRACTION = 0.25
# The median in Hz, and the standard deviation of the logarithm.
_PITCH_DISTRIBUTIONS = {"female": (205, 0.17), "male": (125, 0.22)}
_FORMANT_SCALES = {"female": 1.17, "male": 1.0}


class _Vocalization(NamedTuple):
    """The parameters of a nonverbal sound that consists of series of bursts."""

    burst_frames: int
    bursts_per_series: int
    pitch_ratio: float  # relative to the speaker's pitch
    unvoiced_fraction: float  # of each burst


_VOCALIZATIONS = (
    _Vocalization(19, 7, 1.7, 0.45),  # laughter
    _Vocalization(32, 3, 1.4, 0.8),  # coughing
    _Vocalization(110, 2, 2.6, 0.05),  # crying
)


@dataclass(frozen=True)
class Voice:
    """The WORLD parameters of a clip, at `FRAME_RATE` frames per second."""

    pitch_hz: Samples  # (n_frames,); 0 where unvoiced
    envelope: Samples  # (n_frames, n_bins); the power spectral envelope
    aperiodicity: Samples  # (n_frames, n_bins)

    @property
    def frame_count(self) -> int:
        """The number of frames."""
        return len(self.pitch_hz)

    @property
    def power(self) -> Samples:
        """The total power of each frame."""
        return self.envelope.sum(axis=1)

    @property
    def is_voiced(self) -> np.ndarray:
        """A mask of the frames that have a pitch."""
        return self.pitch_hz > 0

    @property
    def voiced_fraction(self) -> float:
        """The fraction of frames that have a pitch."""
        return float(np.mean(self.is_voiced))

    @property
    def median_pitch_hz(self) -> float:
        """The median pitch of the voiced frames."""
        return float(np.median(self.pitch_hz[self.is_voiced]))

    def interpolate_frames(self, positions: Samples) -> Voice:
        """Return the frames at the fractional indices `positions`."""
        lower = np.floor(positions).astype(int)
        upper = np.ceil(positions).astype(int)
        weights = (positions - lower)[:, None]
        return Voice(
            self.pitch_hz[positions.round().astype(int)],
            self.envelope[lower] ** (1 - weights) * self.envelope[upper] ** weights,
            self.aperiodicity[lower] * (1 - weights) + self.aperiodicity[upper] * weights,
        )

    def scale_formants(self, factor: float) -> Voice:
        """Return a copy with every formant frequency multiplied by `factor`."""
        bins = np.arange(self.envelope.shape[1])
        source_bins = np.minimum(bins / factor, bins[-1]).astype(int)
        return replace(self, envelope=self.envelope[:, source_bins])

    def compress_dynamics(self, strength: float) -> Voice:
        """Return a copy with less variation in power. A `strength` of 0 changes nothing, and 1 levels it."""
        power = self.power
        return replace(self, envelope=self.envelope / (power[:, None] + 0.01 * power.max()) ** strength)


def analyze_voice(samples: Samples) -> Voice:
    """Estimate the WORLD parameters of `samples`."""
    import pyworld

    return Voice(*pyworld.wav2world(samples.astype(np.float64), SAMPLE_RATE, frame_period=1000 / FRAME_RATE))


def synthesize_voice(voice: Voice, length: int) -> Samples:
    """Synthesize `voice`, truncated or zero-padded to `length` samples."""
    import pyworld

    parameters = map(np.ascontiguousarray, (voice.pitch_hz, voice.envelope, voice.aperiodicity))
    samples = pyworld.synthesize(*parameters, SAMPLE_RATE, 1000 / FRAME_RATE)[:length]
    return np.pad(samples, (0, length - len(samples)))


def generate_melody(frame_count: int, tonic_hz: float, rng: Generator) -> Samples:
    """Return a pitch contour in Hz: a random walk on a scale, with portamento, vibrato and drift."""
    scale = SCALES[rng.integers(len(SCALES))]
    frames_per_beat = rng.uniform(0.18, 0.5) * FRAME_RATE
    degree = 0
    frame_notes: list[float] = []
    while len(frame_notes) < frame_count:
        degree = int(np.clip(degree + rng.choice((-3, -2, -1, -1, 0, 1, 1, 2, 3)), -3, 7))
        octave, scale_index = divmod(degree, len(scale))
        note = 12 * octave + scale[scale_index] + rng.normal(0, 0.15)
        frame_notes += [note] * int(frames_per_beat * rng.choice((1, 1, 2, 2, 4)))
    semitones = gaussian_filter1d(np.array(frame_notes[:frame_count]), rng.uniform(1, 4))
    vibrato_cycles = np.cumsum(rng.uniform(4.5, 6.8) + rng.normal(0, 1, frame_count)) / FRAME_RATE
    vibrato_depth = rng.choice((0, 0.3, 0.8)) * rng.random()
    semitones += vibrato_depth * np.sin(2 * np.pi * vibrato_cycles)
    drift = gaussian_filter1d(rng.normal(0, 0.8, frame_count), 15)
    semitones += drift + rng.normal(0, 0.05, frame_count)
    return tonic_hz * 2 ** (semitones / 12)


def convert_to_singing(voice: Voice, rng: Generator) -> Voice:
    """Lengthen the vowels 2 to 7 times and set them to a melody, keeping the frame count."""
    frame_count = voice.frame_count
    power = voice.power
    is_vowel = voice.is_voiced & (power >= 0.3 * np.median(power[voice.is_voiced]))
    run_indices = np.cumsum(np.diff(is_vowel, prepend=False))
    duration_factors = rng.uniform(2, 7, frame_count + 1)[run_indices]
    frame_ends = np.cumsum(np.where(is_vowel, duration_factors, 1))
    # The excerpt starts near a vowel, because a pause can be as long as a short clip.
    start = np.clip(rng.choice(frame_ends[is_vowel]) - frame_count / 4, 0, frame_ends[-1] - frame_count)
    frame_indices = np.arange(frame_count)
    song = voice.interpolate_frames(np.interp(start + frame_indices, frame_ends, frame_indices))
    tonic_hz = voice.median_pitch_hz * rng.uniform(1, 1.6)
    return replace(song, pitch_hz=np.where(song.is_voiced, generate_melody(frame_count, tonic_hz, rng), 0))


def convert_to_syllabic_singing(voice: Voice, rng: Generator) -> Voice:
    """Set each syllable to one note on a beat, near the speaking rate and keeping the frame count."""
    positions = beats.align_syllables_to_grid(voice.power, rng.uniform(20, 38), rng)
    song = voice.interpolate_frames(positions)
    syllable_indices = np.searchsorted(beats.find_syllable_frames(voice.power)[1:], positions + 5)
    scale = np.array(SCALES[rng.integers(len(SCALES))])
    degrees = np.clip(np.cumsum(rng.choice((-2, -1, 0, 0, 1, 2), syllable_indices.max() + 1)), -4, 6)
    octaves, scale_indices = np.divmod(degrees, len(scale))
    notes = 12 * octaves + scale[scale_indices] + rng.normal(0, 0.2, len(degrees))
    semitones = gaussian_filter1d(notes[syllable_indices], rng.uniform(1, 3))
    semitones += gaussian_filter1d(rng.normal(0, 0.6, voice.frame_count), 4)
    tonic_hz = voice.median_pitch_hz * rng.uniform(1, 1.6)
    song = song.compress_dynamics(rng.uniform(0.1, 0.6))
    return replace(song, pitch_hz=np.where(song.is_voiced, tonic_hz * 2 ** (semitones / 12), 0))


def generate_syllabic_songs(output_directory: Path, max_clips: int, seed: int) -> Iterator[Clip]:
    """Yield songs converted from the read speech of the training sources built in `output_directory`."""
    rows: list[dict[str, str]] = []
    for table_path in sorted(output_directory.glob("audio/*/rows.csv")):
        rows += csv.DictReader(table_path.read_text("utf-8").splitlines())
    speech_rows = [row for row in rows if row["kind"] == "read speech" and row["split"] == "train"]
    rng = create_rng(seed, "quick songs")
    for index in rng.permutation(len(speech_rows))[:max_clips]:
        row = speech_rows[index]
        samples = decode_audio((output_directory / row["path"]).read_bytes())
        voice = analyze_voice(samples)
        if voice.voiced_fraction >= _MIN_VOICED_FRACTION:
            song = synthesize_voice(convert_to_syllabic_singing(voice, rng), len(samples))
            yield Clip(song, "music", "made quick singing", row["group"], gender="", licence=row["licence"])


def convert_to_humming(voice: Voice, rng: Generator) -> Voice:
    """Apply one nasal timbre to all frames, reduce the variation in level, and suppress consonants."""
    power = voice.power
    frequencies_hz = np.linspace(0, SAMPLE_RATE / 2, voice.envelope.shape[1])
    timbre = np.exp(np.log(voice.envelope[voice.is_voiced]).mean(axis=0))
    low_pass = 1 / (1 + (frequencies_hz / rng.uniform(250, 500)) ** 4)
    timbre *= low_pass + 10 ** -rng.uniform(1.5, 3)
    levels = gaussian_filter1d(np.where(voice.is_voiced, np.sqrt(power / power.max()), 0), 3) + 1e-6
    return replace(voice, envelope=np.outer(levels * np.where(voice.is_voiced, 1, 0.01), timbre))


def simulate_whispering(voice: Voice, rng: Generator) -> Voice:
    """Replace the pitched excitation with noise, and attenuate the low frequencies."""
    frequencies_hz = np.linspace(1, SAMPLE_RATE / 2, voice.envelope.shape[1])
    cutoff_hz = rng.uniform(20, 900)
    envelope = voice.envelope / (1 + (cutoff_hz / frequencies_hz) ** 3)
    return Voice(np.zeros_like(voice.pitch_hz), envelope, np.ones_like(envelope))


def raise_pitch(voice: Voice, rng: Generator) -> Voice:
    """Simulate a child's or an excited voice, so that a high pitch does not identify singing."""
    median_hz = voice.median_pitch_hz
    pitch_ratio = rng.uniform(1.1, 2.2)
    intonation = (voice.pitch_hz / median_hz) ** rng.uniform(0.8, 1.8)
    pitch_hz = np.minimum(median_hz * pitch_ratio * intonation, 700)
    return replace(voice.scale_formants(pitch_ratio ** rng.uniform(0.1, 0.55)), pitch_hz=pitch_hz)


def convert_gender(voice: Voice, source_gender: str, target_gender: str, rng: Generator) -> Voice:
    """Draw a pitch and formant scale typical of `target_gender`, keeping the words and the channel."""
    median_hz, log_deviation = _PITCH_DISTRIBUTIONS[target_gender]
    pitch_hz = voice.pitch_hz * median_hz * rng.lognormal(0, log_deviation) / voice.median_pitch_hz
    formant_ratio = _FORMANT_SCALES[target_gender] / _FORMANT_SCALES[source_gender] * rng.lognormal(0, 0.025)
    return replace(voice.scale_formants(formant_ratio), pitch_hz=pitch_hz)


def _generate_burst_contours(
    vocalization: _Vocalization, frame_count: int, rng: Generator
) -> tuple[Samples, Samples]:
    """Return the level and the relative pitch of each frame, for series of bursts separated by pauses."""
    unvoiced_fraction = vocalization.unvoiced_fraction
    levels: list[float] = []
    pitch_ratios: list[float] = []
    while len(levels) < frame_count:
        for burst_index in range(rng.integers(1, vocalization.bursts_per_series + 2)):
            phase = np.linspace(0, 1, int(vocalization.burst_frames * rng.uniform(0.7, 1.3)))
            window = np.sin(np.pi * phase) ** 2
            shape = np.exp(-9 * phase) if unvoiced_fraction > 0.5 else window ** (5 * unvoiced_fraction)
            levels.extend(shape * 0.8**burst_index * rng.lognormal(0, 0.5))
            contour_octaves = 0.3 * window + rng.normal(0, 0.1) - 0.2 * phase
            contour = vocalization.pitch_ratio * 0.96**burst_index * 2**contour_octaves
            is_voiced = phase > unvoiced_fraction * rng.uniform(0.5, 1.3)
            pitch_ratios.extend(np.where(is_voiced, contour, 0))
        pause = [0.0] * rng.integers(10, 90)
        levels += pause
        pitch_ratios += pause
    return np.array(levels[:frame_count]), np.array(pitch_ratios[:frame_count])


def convert_to_vocalization(voice: Voice, rng: Generator) -> Voice:
    """Simulate laughter, coughing or crying with bursts of the speaker's loudest vowel."""
    frame_count = voice.frame_count
    vowel_frame = np.argmax(np.where(voice.is_voiced, voice.power, 0))
    vocalization = _VOCALIZATIONS[rng.integers(len(_VOCALIZATIONS))]
    levels, pitch_ratios = _generate_burst_contours(vocalization, frame_count, rng)
    frame_offsets = gaussian_filter1d(rng.normal(0, 8, frame_count), 8)
    vowel = voice.interpolate_frames(np.clip(vowel_frame + frame_offsets, 0, frame_count - 1))
    jitter = rng.lognormal(0, 0.03, frame_count)
    pitch_hz = np.minimum(voice.pitch_hz[vowel_frame] * pitch_ratios, 600) * jitter
    timbre = (vowel.envelope / vowel.power[:, None]) ** rng.uniform(0.5, 1)
    envelope = timbre * (levels[:, None] + 1e-6)
    aperiodicity = vowel.aperiodicity ** rng.uniform(0.2, 1)
    return Voice(pitch_hz, envelope, aperiodicity).scale_formants(vocalization.pitch_ratio**0.25)


def synthesize_rap(voice: Voice, length: int, rng: Generator) -> Samples:
    """Align the syllables to a drum loop, and mix in the loop at -2 to 6 dB relative to the vocals."""
    step_s = beats.draw_step_duration(rng)
    positions = beats.align_syllables_to_grid(voice.power, step_s * FRAME_RATE, rng)
    aligned = voice.interpolate_frames(positions).compress_dynamics(rng.uniform(0.2, 0.7))
    vocals = synthesize_voice(replace(aligned, pitch_hz=aligned.pitch_hz * rng.uniform(1, 1.35)), length)
    loop = beats.synthesize_loop(length, step_s, rng)
    return vocals / compute_rms(vocals) + loop * convert_db_to_gain(rng.uniform(-2, 6))


def _create_variant(clip: Clip, voice: Voice, label: str, kind: str, gender: str = "") -> Clip:
    samples = synthesize_voice(voice, len(clip.samples))
    return replace(clip, samples=samples, label=label, kind=kind, gender=gender)


def _create_speech_variant(clip: Clip, voice: Voice, rng: Generator) -> Clip:
    draw = rng.random()
    if draw < 0.5:
        return _create_variant(clip, voice, "speech", "vocoded speech", clip.gender)
    if draw < 0.75:
        return _create_variant(clip, simulate_whispering(voice, rng), "speech", "made whisper")
    return _create_variant(clip, raise_pitch(voice, rng), "speech", "made high voice")


def _create_music_variant(clip: Clip, voice: Voice, rng: Generator) -> Clip:
    draw = rng.random()
    if draw < 0.62:
        return _create_variant(clip, convert_to_singing(voice, rng), "music", "made singing")
    if draw < 0.77:
        humming = convert_to_humming(convert_to_singing(voice, rng), rng)
        return _create_variant(clip, humming, "music", "made humming")
    samples = synthesize_rap(voice, len(clip.samples), rng)
    return replace(clip, samples=samples, label="music", kind="made rap", gender="")


def generate_vocoded_clips(clip: Clip, rng: Generator) -> Iterator[Clip]:
    """Yield vocoded variants of `clip`, all with its length and group.

    The first keeps the label, so that vocoder artifacts do not predict a label. Speech also yields music and,
    with probability 0.2, a nonverbal vocalization. Speech that is mostly unvoiced yields nothing.
    """
    voice = analyze_voice(clip.samples)
    if clip.label != "speech":
        kind = f"vocoded {clip.label}"
        if rng.random() < 0.7:
            yield _create_variant(clip, voice, clip.label, kind, clip.gender)
        else:
            yield _create_variant(clip, simulate_whispering(voice, rng), clip.label, kind)
    elif voice.voiced_fraction >= _MIN_VOICED_FRACTION:
        yield _create_speech_variant(clip, voice, rng)
        yield _create_music_variant(clip, voice, rng)
        if rng.random() < 0.2:
            yield _create_variant(clip, convert_to_vocalization(voice, rng), "other", "made outburst")
