"""Synthesised speech for the examples' model. Needs espeak-ng and sox."""

import subprocess

import numpy as np

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16_000


def synthesise(text: str, voice: str = "en-us", words_per_minute: int = 140) -> np.ndarray:
    wav = subprocess.check_output(["espeak-ng", "-v", voice, "-s", str(words_per_minute), "--stdout", text])
    resample = ["sox", "-V1", "-t", "wav", "-", "-t", "f32", "-r", str(RATE), "-"]
    return np.frombuffer(subprocess.check_output(resample, input=wav), dtype=np.float32)
