"""Scenes: augmented excerpts of labeled clips, some of them mixed with another clip as background."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import librosa
import numpy as np
from numpy.random import Generator

from earsift.arrays import BoolArray, FloatArray, Frames, IntArray
from earsift.audio.features.frames import FRAME_SETTINGS, convert_db_to_levels, convert_levels_to_db
from earsift.commands.train.augmentations import (
    AugmentationSettings,
    add_reverberation,
    augment_source,
    mix_powers,
    sample_colored_noise,
    simulate_channel,
    stretch_time,
    warp_frequency,
)
from earsift.models.segmentation.activity import detect_activity_by_level

SPEECH = "speech"
MUSIC = "music"
OTHER = "other"
# For each label, the backgrounds that can be mixed in without changing it: (label, min_snr_db, max_snr_db).
# A repeated entry is twice as likely.
_BACKGROUNDS = {
    SPEECH: ((MUSIC, 4, 26), (MUSIC, 4, 26), (OTHER, 0, 28)),
    MUSIC: ((MUSIC, 0, 20), (OTHER, 10, 30)),
    OTHER: ((OTHER, 0, 20),),
}
# A crop whose peak is over 30 dB below its clip's peak is treated as silence. In quantization levels.
_MAX_PEAK_DROP_LEVELS = round(30 / FRAME_SETTINGS.step_db)
_MAX_CROP_ATTEMPTS = 4
_MIN_SIGNAL_FRAMES = 60  # of a scene with inserted pauses
_PAUSE_INDEX = -1


def has_content_labels(labels: Sequence[str]) -> bool:
    """Return whether `labels` include speech and music, so that one class can be another's background."""
    return SPEECH in labels and MUSIC in labels


class Scene(NamedTuple):
    """An augmented training input with its frame-level targets."""

    frames: Frames
    has_music_background: bool
    is_speech: BoolArray  # (n_frames,)
    source_frame_indices: (
        IntArray  # (n_frames,): index into all sampled frames; negative in an inserted pause
    )


class _Excerpt(NamedTuple):
    frames: Frames
    is_speech: BoolArray
    source_frame_indices: IntArray


class AugmentationSampler:
    """Draws scenes from `clips`. Backgrounds come only from the same `clips`.

    The clips may be a subset of a larger sample of passages. `passage_indices` are then their indices in that
    sample, and `frame_offsets` the indices of their first frames.
    """

    def __init__(
        self,
        clips: Sequence[Frames],
        clip_labels: IntArray,
        weights: FloatArray,
        labels: Sequence[str],
        settings: AugmentationSettings,
        passage_indices: IntArray | None = None,
        frame_offsets: IntArray | None = None,
    ) -> None:
        self.clips = clips
        self.clip_labels = clip_labels
        self.labels = tuple(labels)
        self.passage_indices = np.arange(len(clips)) if passage_indices is None else passage_indices
        self._frame_offsets = np.zeros(len(clips), np.int64) if frame_offsets is None else frame_offsets
        self._speech_masks: dict[int, BoolArray] = {}  # by clip index, computed on first use
        self._has_content_labels = has_content_labels(labels)
        self._settings = replace(settings, warp=settings.kind_warp) if self._has_content_labels else settings
        self._peak_levels = [int(clip.max()) for clip in clips]
        self._cumulative_weights = {
            labels[index]: np.cumsum(weights * (clip_labels == index)) for index in np.unique(clip_labels)
        }

    @property
    def adds_music_background(self) -> bool:
        """Whether speech is sometimes mixed with background music."""
        return self._has_content_labels and self._settings.background > 0

    def sample_clip(self, label: str, rng: Generator) -> int:
        """Return the index of a clip with `label`, with probability proportional to its weight."""
        cumulative_weights = self._cumulative_weights[label]
        return int(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1], side="right"))

    def sample_scene(self, clip_index: int, frame_count: int, rng: Generator) -> Scene:
        """Return an augmented excerpt of `frame_count` frames. Pauses may be inserted, whatever the label."""
        signal_frame_count = frame_count
        if frame_count > _MIN_SIGNAL_FRAMES and rng.random() < self._settings.pause:
            signal_frame_count = max(_MIN_SIGNAL_FRAMES, round(frame_count * rng.uniform(0.15, 0.95)))
        excerpt = self._sample_excerpt(clip_index, signal_frame_count, rng)

        # The pause frames are distributed before, within and after the signal.
        before, within, after = rng.multinomial(frame_count - signal_frame_count, rng.dirichlet([0.5] * 3))
        split_index = rng.integers(signal_frame_count + 1)
        run_lengths = [before, split_index, within, signal_frame_count - split_index, after]
        signal_mask = np.repeat([False, True, False, True, False], run_lengths)
        is_speech = np.zeros(frame_count, bool)
        is_speech[signal_mask] = excerpt.is_speech
        source_frames = np.full(frame_count, _PAUSE_INDEX)
        source_frames[signal_mask] = excerpt.source_frame_indices

        label = self._get_label(clip_index)
        frames, has_music_background = self.augment_frames(excerpt.frames, label, rng, signal_mask)
        return Scene(frames, has_music_background, is_speech, source_frames)

    def augment_frames(
        self, frames: Frames, label: str, rng: Generator, signal_mask: BoolArray | None = None
    ) -> tuple[Frames, bool]:
        """Return the augmented `frames`, and whether background music was added.

        With `signal_mask`, `frames` fill the indices where it is true, and the other indices become pauses.
        """
        settings = self._settings
        powers = self._augment_source(frames, rng)
        if label == MUSIC and SPEECH in self._cumulative_weights and rng.random() < settings.song:
            powers = self._add_vocals(powers, rng)
            label = ""  # a song gets no further background
        if signal_mask is not None and len(signal_mask) > len(frames):
            powers = _insert_pauses(powers, signal_mask, rng)
        snr_offset_db = 10 * np.log10(len(frames) / len(powers))  # so that an SNR excludes the pauses

        has_music_background = False
        min_noise_snr_db = 0.0
        backgrounds = [entry for entry in _BACKGROUNDS.get(label, ()) if entry[0] in self._cumulative_weights]
        if backgrounds and rng.random() < settings.background:
            background_label, min_snr_db, max_snr_db = backgrounds[rng.integers(len(backgrounds))]
            snr_db = rng.uniform(min_snr_db, max_snr_db) + snr_offset_db
            powers = mix_powers(powers, self._sample_background(background_label, len(powers), rng), snr_db)
            if background_label == MUSIC:
                has_music_background = True
                min_noise_snr_db = snr_db  # music that is masked by noise cannot be learned
        elif (label == SPEECH or not self._has_content_labels) and rng.random() < settings.babble:
            babble = self._sample_babble(len(powers), rng)
            powers = mix_powers(powers, babble, rng.uniform(3, 20) + snr_offset_db)
        return convert_db_to_levels(
            simulate_channel(powers, settings, rng, min_noise_snr_db)
        ), has_music_background

    def _get_label(self, clip_index: int) -> str:
        return self.labels[self.clip_labels[clip_index]]

    def _sample_background(self, label: str, frame_count: int, rng: Generator) -> FloatArray:
        excerpt = self._sample_excerpt(self.sample_clip(label, rng), frame_count, rng)
        return self._augment_source(excerpt.frames, rng)

    def _sample_babble(self, frame_count: int, rng: Generator) -> FloatArray:
        speech_labels = [SPEECH] if self._has_content_labels else list(self._cumulative_weights)
        voice_labels = rng.choice(speech_labels, rng.integers(3, 7))
        voices = [self._sample_background(label, frame_count, rng) for label in voice_labels]
        return np.sum([voice / voice.mean() for voice in voices], axis=0)

    def _augment_source(self, frames: Frames, rng: Generator) -> FloatArray:
        """Return the power spectrogram of `frames` after `augment_source`."""
        return librosa.db_to_power(augment_source(convert_levels_to_db(frames), self._settings, rng))

    def _add_vocals(self, music: FloatArray, rng: Generator) -> FloatArray:
        """Mix `music` with slowed, pitch-shifted speech, since openly licensed singing is scarce."""
        slowdown = rng.uniform(1, 3.5)
        excerpt = self._sample_excerpt(self.sample_clip(SPEECH, rng), len(music), rng, slowdown)
        voice_db = augment_source(convert_levels_to_db(excerpt.frames), self._settings, rng)
        voice = librosa.db_to_power(warp_frequency(voice_db, rng.uniform(1, 1.4)))
        voice = add_reverberation(voice, rng.uniform(0.3, 1.5), rng.uniform(-15, 0), rng)
        # The closer the voice is to ordinary speech, the lower its maximum level.
        return mix_powers(music, voice, rng.uniform(3 - 3 * slowdown, 6))

    def _sample_excerpt(
        self, clip_index: int, frame_count: int, rng: Generator, slowdown: float = 1
    ) -> _Excerpt:
        speed = np.exp(rng.uniform(-1, 1) * self._settings.stretch)
        missing_frame_count = max(1, round(frame_count / slowdown * speed))
        label = self._get_label(clip_index)
        crops = [self._sample_crop(clip_index, missing_frame_count, rng)]
        missing_frame_count -= len(crops[-1].frames)
        # Other clips of the same label fill the remainder, because looping would add a false rhythm and
        # padding would reveal the clip's length.
        while missing_frame_count > 0:
            crops.append(self._sample_crop(self.sample_clip(label, rng), missing_frame_count, rng))
            missing_frame_count -= len(crops[-1].frames)
        return _Excerpt._make(
            stretch_time(np.concatenate(column), frame_count) for column in zip(*crops, strict=True)
        )

    def _sample_crop(self, clip_index: int, max_frames: int, rng: Generator) -> _Excerpt:
        clip = self.clips[clip_index]
        for _ in range(_MAX_CROP_ATTEMPTS):
            start = int(rng.random() * max(1, len(clip) - max_frames + 1))
            crop = clip[start : start + max_frames]
            if crop.max() >= self._peak_levels[clip_index] - _MAX_PEAK_DROP_LEVELS:
                break
        if clip_index not in self._speech_masks:
            is_speech_clip = self._get_label(clip_index) == SPEECH
            self._speech_masks[clip_index] = (
                detect_activity_by_level(clip) if is_speech_clip else np.zeros(len(clip), bool)
            )
        source_frames = self._frame_offsets[clip_index] + start + np.arange(len(crop))
        return _Excerpt(crop, self._speech_masks[clip_index][start : start + max_frames], source_frames)


def _insert_pauses(powers: FloatArray, signal_mask: BoolArray, rng: Generator) -> FloatArray:
    """Return `powers` at the true indices of `signal_mask`, with pauses at the others.

    In 40% of calls, noise shaped like the noise floor of `powers` is added, and in 40% random colored noise.
    """
    noise = sample_colored_noise(len(signal_mask), rng)
    noise_choice = rng.random()
    if noise_choice < 0.4:
        decile_index = len(powers) // 10
        noise_floor = np.partition(powers, decile_index, axis=0)[decile_index]
        noise *= noise_floor / noise.mean(axis=0)
    padded = np.zeros_like(noise)
    padded[signal_mask] = powers
    return mix_powers(padded, noise, rng.uniform(12, 45)) if noise_choice < 0.8 else padded
