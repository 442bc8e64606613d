"""Training batches of scenes, with the targets of each time step.

A scene is an augmented excerpt of a passage; see `scenes`.
A row is one input sequence of a batch. A time step is STEP_FRAMES frames, and has one network output.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from earsift.arrays import BoolArray, FloatArray, IntArray
from earsift.commands.train.scenes import AugmentationSampler
from earsift.models.neural.convnet import ACTIVITY_FRAMES, STEP_FRAMES, normalize_input

# Batches cycle through these row lengths, so length is independent of the label. As with real passages, few
# are multiples of STEP_FRAMES.
_ROW_FRAMES = (50, 203, 992, 91, 512, 384, 140, 768, 69, 305, 640, 176, 437, 989)
# Rows of these lengths concatenate several scenes, so that the network learns to locate label changes.
_SCENES_PER_ROW = {384: 2, 512: 2, 640: 2, 768: 3, 992: 2}
_MIN_SCENE_STEPS = 4  # of a concatenated scene


class Batch(NamedTuple):
    """The inputs and targets of one optimizer step."""

    inputs: FloatArray  # (n_rows, n_frames, n_bands)
    scene_indices: IntArray  # (n_rows, n_steps): the scene that each time step belongs to
    source_step_indices: (
        IntArray  # (n_rows, n_steps): index into all sampled steps; negative in an inserted pause
    )
    speech_fractions: (
        FloatArray  # (n_rows, n_steps, STEP_FRAMES / ACTIVITY_FRAMES): the fraction of speech frames
    )
    labels: IntArray  # (n_scenes,)
    passage_indices: IntArray  # (n_scenes,): into the sample
    has_music_background: BoolArray  # (n_scenes,)


def sample_batch(sampler: AugmentationSampler, batch_index: int, batch_frames: int, rng: Generator) -> Batch:
    """Return a batch of about `batch_frames` frames in which all labels are equally frequent."""
    row_frame_count = _ROW_FRAMES[batch_index % len(_ROW_FRAMES)]
    row_count = max(2, batch_frames // row_frame_count)
    step_count = -(-row_frame_count // STEP_FRAMES)
    scene_lengths = np.full(row_count, row_frame_count)
    if scenes_per_row := _SCENES_PER_ROW.get(row_frame_count):
        proportions = rng.dirichlet(np.ones(scenes_per_row), row_count)
        extra_steps = rng.multinomial(step_count - scenes_per_row * _MIN_SCENE_STEPS, proportions)
        scene_lengths = STEP_FRAMES * (_MIN_SCENE_STEPS + extra_steps).ravel()

    label_count = len(sampler.labels)
    labels = rng.permutation((np.arange(len(scene_lengths)) + rng.integers(label_count)) % label_count)
    clip_indices = [sampler.sample_clip(sampler.labels[label], rng) for label in labels]
    scenes = [
        sampler.sample_scene(clip_index, frame_count, rng)
        for clip_index, frame_count in zip(clip_indices, scene_lengths.tolist(), strict=True)
    ]

    def group_by_step(frame_values: np.ndarray) -> np.ndarray:
        """Reshape one value per frame to (n_rows, n_steps, STEP_FRAMES), padding the last step."""
        padding = ((0, 0), (0, -row_frame_count % STEP_FRAMES))
        padded = np.pad(frame_values.reshape(row_count, row_frame_count), padding, mode="edge")
        return padded.reshape(row_count, step_count, STEP_FRAMES)

    rows = np.concatenate([scene.frames for scene in scenes]).reshape(row_count, row_frame_count, -1)
    is_speech = group_by_step(np.concatenate([scene.is_speech for scene in scenes]))
    source_frames = group_by_step(np.concatenate([scene.source_frame_indices for scene in scenes]))
    return Batch(
        inputs=np.stack([normalize_input(row) for row in rows]),
        scene_indices=group_by_step(np.repeat(np.arange(len(scenes)), scene_lengths))[..., 0].copy(),
        source_step_indices=source_frames[..., 0] // STEP_FRAMES,
        speech_fractions=is_speech.reshape(row_count, step_count, -1, ACTIVITY_FRAMES).mean(
            axis=3, dtype=np.float32
        ),
        labels=labels,
        passage_indices=sampler.passage_indices[clip_indices],
        has_music_background=np.array([scene.has_music_background for scene in scenes]),
    )
