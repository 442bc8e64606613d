"""Synthetic speech from eSpeak NG's formant voices and Piper's neural voices."""

import subprocess
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from scipy import signal

from recipe.audio import SAMPLE_RATE, decode_audio
from recipe.clips import Clip, create_rng, draw_clip_length

WORDS = """the a our every this that many no river window teacher garden message station evening number
question music letter yellow quick careful strange heavy early warm opens follows remembers carries brings
watches calls under behind through without before because and but today again please thank you seven
twenty hundred"""
ESPEAK_LANGUAGES = ("en-us", "en-gb", "de", "fr", "es", "it", "pl", "hi", "tr", "sv")
ESPEAK_VARIANTS = ("m1", "m2", "m3", "m4", "m7", "f1", "f2", "f3", "f4", "f5", "klatt", "klatt2", "whisper")
PIPER_REPOSITORY = "rhasspy/piper-voices"
PIPER_REVISION = "787e2bde51f316fdd6727dbe37b765f37c766413"
PIPER_VOICE_GENDERS = {
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium": "female",
    "en/en_US/john/medium/en_US-john-medium": "male",
}


def generate_text(length: int, rng: Generator) -> str:
    """Return random words and punctuation that last longer than `length` samples when spoken."""
    words = rng.choice(WORDS.split(), 4 * length // SAMPLE_RATE + 2)
    return " ".join(word + rng.choice(("", ",", ".", "?"), p=(0.85, 0.06, 0.07, 0.02)) for word in words)


def generate_espeak_clips(clip_count: int, seed: int) -> Iterator[Clip]:
    """Yield `clip_count` clips from eSpeak NG, with a random voice, language, speed and pitch."""
    rng = create_rng(seed, "espeak")
    for _ in range(clip_count):
        length = draw_clip_length(rng)
        variant = rng.choice(ESPEAK_VARIANTS)
        language = rng.choice(ESPEAK_LANGUAGES)
        words_per_minute = rng.integers(120, 200)
        pitch = rng.integers(25, 75)
        options = [f"-v{language}+{variant}", f"-s{words_per_minute}", f"-p{pitch}"]
        command = ["espeak-ng", "--stdout", *options, generate_text(length, rng)]
        samples = decode_audio(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        yield Clip(samples[:length], "speech", "made voice", f"espeak/{variant}", gender="", licence="CC0")


def generate_piper_clips(clip_count: int, seed: int) -> Iterator[Clip]:
    """Yield `clip_count` clips from Piper. Its models sample noise internally, which `seed` does not fix."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    rng = create_rng(seed, "piper")
    for voice_path, gender in PIPER_VOICE_GENDERS.items():
        model_path = hf_hub_download(PIPER_REPOSITORY, f"{voice_path}.onnx", revision=PIPER_REVISION)
        config_path = hf_hub_download(PIPER_REPOSITORY, f"{voice_path}.onnx.json", revision=PIPER_REVISION)
        voice = PiperVoice.load(model_path, config_path)
        group = f"piper/{voice_path.split('/')[2]}"
        for _ in range(clip_count // len(PIPER_VOICE_GENDERS)):
            length = draw_clip_length(rng)
            chunks = voice.synthesize(generate_text(length, rng))
            speech = np.concatenate([chunk.audio_float_array for chunk in chunks])
            samples = signal.resample_poly(speech, SAMPLE_RATE, voice.config.sample_rate)
            yield Clip(samples[:length], "speech", "made voice", group, gender, licence="CC0")
