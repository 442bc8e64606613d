"""The augmented clips (scenes) and the batches on which the convolutional network is trained."""

import numpy as np
import pytest

from earsift.commands.train.augmentations import AugmentationSettings
from earsift.commands.train.neural.batches import sample_batch
from earsift.commands.train.scenes import AugmentationSampler
from earsift.models.segmentation.activity import detect_activity_by_level

NO_AUGMENTATION = dict.fromkeys(vars(AugmentationSettings()), 0)


def create_sampler(labels, **settings):
    """Create a sampler in which label i has a long and a short clip, with energy only in band 10 * i."""
    clips = []
    for label_index in range(len(labels)):
        for frame_count in (400, 7):
            frames = np.full((frame_count, 40), 20, np.uint8)
            frames[:, 10 * label_index] = 200
            clips.append(frames)
    label_indices = np.arange(len(clips)) // 2
    weights = np.tile([3.0, 1.0], len(labels))
    return AugmentationSampler(clips, label_indices, weights, labels, AugmentationSettings(**settings))


def test_disabled_augmentations_keep_clip():
    sampler = create_sampler(["music", "speech"], **NO_AUGMENTATION)
    np.testing.assert_array_equal(
        sampler.sample_scene(2, 100, np.random.default_rng(0)).frames, sampler.clips[2][:100]
    )


@pytest.mark.parametrize("frame_count", [1, 2, 50, 700])
def test_scene_length_and_determinism(frame_count):
    sampler = create_sampler(["music", "other", "speech"])
    for seed in range(30):
        first, second = (
            sampler.sample_scene(seed % 6, frame_count, np.random.default_rng(seed)) for _ in range(2)
        )
        assert first.frames.shape == (frame_count, 40)
        np.testing.assert_array_equal(first.frames, second.frames)


def test_music_background_is_flagged_and_quieter():
    sampler = create_sampler(["music", "speech"], **NO_AUGMENTATION | {"background": 0.5})
    rng = np.random.default_rng(0)
    scenes = [sampler.sample_scene(2, 50, rng) for _ in range(40)]
    has_music_energy = [bool(scene.frames[0, 0] > 100) for scene in scenes]
    assert [scene.has_music_background for scene in scenes] == has_music_energy
    assert {scene.has_music_background for scene in scenes} == {True, False}
    assert all(scene.frames[0, 0] < scene.frames[0, 10] for scene in scenes)


def test_non_content_labels_are_not_mixed():
    sampler = create_sampler(["female", "male"], **NO_AUGMENTATION | {"background": 1})
    rng = np.random.default_rng(0)
    assert max(sampler.sample_scene(3, 50, rng).frames[:, 0].max() for _ in range(20)) == 20


def test_clips_are_sampled_by_weight():
    sampler = create_sampler(["a", "b"])
    rng = np.random.default_rng(0)
    counts = np.bincount([sampler.sample_clip("b", rng) for _ in range(2000)])
    # Label "b" has clips 2 and 3, whose weights are 3 and 1.
    assert counts / 2000 == pytest.approx([0, 0, 0.75, 0.25], abs=0.03)


def test_inserted_pause_targets():
    sampler = create_sampler(["music", "speech"], **NO_AUGMENTATION | {"pause": 1})
    rng = np.random.default_rng(0)
    for _ in range(20):
        scene = sampler.sample_scene(2, 300, rng)
        is_signal = scene.frames[:, 10] >= 198
        assert 60 <= is_signal.sum() < 300
        assert scene.is_speech.tolist() == (scene.source_frame_indices >= 0).tolist() == is_signal.tolist()


def test_music_has_no_speech_activity():
    sampler = create_sampler(["music", "speech"], song=1)
    scene = sampler.sample_scene(0, 300, np.random.default_rng(0))
    assert not scene.is_speech.any()


def test_activity_bridges_pauses_and_ignores_clicks():
    run_lengths = [50, 40, 15, 40, 30, 40, 50, 3, 50]
    frames = np.repeat([80, 180] * 4 + [80], run_lengths)[:, None] * np.ones(40, np.uint8)
    expected = np.repeat([0, 1, 1, 1, 0, 1, 0, 0, 0], run_lengths)
    np.testing.assert_array_equal(detect_activity_by_level(frames.astype(np.uint8)), expected)


def test_batch_step_targets():
    sampler = create_sampler(["music", "speech"], **NO_AUGMENTATION)
    rng = np.random.default_rng(0)
    for batch_index in range(13):
        batch = sample_batch(sampler, batch_index, 2048, rng)
        # One network step covers 16 frames.
        loud_band = batch.inputs[:, ::16].argmax(axis=2)
        np.testing.assert_array_equal(10 * batch.labels[batch.scene_indices], loud_band)
        np.testing.assert_array_equal(batch.speech_fractions[..., 0], loud_band == 10)
