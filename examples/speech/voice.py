"""Synthesised speech for the examples' model. Needs espeak-ng and sox."""

import subprocess

import numpy as np

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16_000


def resample(wav: bytes) -> np.ndarray:
    """One channel at the model's rate."""
    command = ["sox", "-V1", "-t", "wav", "-", "-t", "f32", "-c", "1", "-r", str(RATE), "-"]
    return np.frombuffer(subprocess.check_output(command, input=wav), dtype=np.float32)


def synthesise(text: str, voice: str = "en-us", words_per_minute: int = 140) -> np.ndarray:
    return resample(subprocess.check_output(["espeak-ng", "-v", voice, "-s", str(words_per_minute), "--stdout", text]))
