"""Prints SRT subtitles for an English recording, one for each line of its transcript.

    python examples/speech/subtitles.py talk.wav talk.txt > talk.srt
    python examples/speech/subtitles.py --check    # on speech that is synthesised at known times

Needs sox, for --check espeak-ng too, and `pip install . transformers`. `losshead align` takes more care with text.
"""

import argparse
import html
import string
from pathlib import Path
from typing import Any

import losshead
import numpy as np
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor
from voice import MODEL, RATE, resample, synthesise

# Samples in a frame, in the window that the model hears at once, and in its margins.
HOP, WINDOW, MARGIN = 320, 20 * RATE, 2 * RATE
WILDCARD = -1
# Seconds. The model marks a sound with one frame, somewhere within it.
TOLERANCE = 0.25
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def listen(audio: np.ndarray, processor: Any) -> torch.Tensor:
    """The logits. Attention grows with the square of the length, so a long recording goes in windows."""
    model: Any = Wav2Vec2ForCTC.from_pretrained(MODEL)
    model.to(DEVICE)
    parts = []
    for start in range(0, len(audio), WINDOW):
        first = max(0, start - MARGIN)
        values = processor(audio[first : start + WINDOW + MARGIN], sampling_rate=RATE, return_tensors="pt").input_values
        parts.append(model(values.to(DEVICE)).logits[:, (start - first) // HOP :][:, : WINDOW // HOP])
    return torch.cat(parts, 1)


def time_lines(audio: np.ndarray, lines: list[str]) -> list[tuple[float, float]]:
    processor: Any = Wav2Vec2Processor.from_pretrained(MODEL)
    classes = processor.tokenizer.get_vocab()

    def spell(word: str) -> list[int]:
        letters = word.upper().replace("’", "'").strip(string.punctuation + "“”‘")
        return [classes[it] for it in letters] if letters and set(letters) <= classes.keys() - {"|"} else [WILDCARD]

    spelled = [[spell(word) for word in line.split()] for line in lines]
    target = [label for line in spelled for word in line for label in (*word, classes["|"])][:-1]
    paths, scores = losshead.forced_align(
        listen(audio, processor), torch.tensor([target]), input_kind="logits", wildcard=WILDCARD
    )
    lengths = [sum(map(len, line)) for line in spelled]
    spans = losshead.merge_words(losshead.merge_tokens(paths[0], scores[0]), lengths, classes["|"])
    return [(span.start * HOP / RATE, span.end * HOP / RATE) for span in spans]


def clock(seconds: float) -> str:
    time = round(seconds * 1000)
    return f"{time // 3_600_000:02}:{time // 60_000 % 60:02}:{time // 1000 % 60:02},{time % 1000:03}"


def check() -> None:
    lines = ["The ferry left at dawn.", "It was built in 1999,", "and nobody", "has painted it since."] * 4
    pieces, truth, start = [], [], 0
    for index, line in enumerate(lines):
        speech, pause = synthesise(line), np.zeros(RATE * (1 + index % 3) // 2, np.float32)
        loud = np.flatnonzero(np.abs(speech) > 0.01) + start + len(pause)
        truth.append((loud[0] / RATE, loud[-1] / RATE))
        pieces += [pause, speech]
        start += len(pause) + len(speech)
    errors = np.abs(np.subtract(time_lines(np.concatenate(pieces), lines), truth))
    print(f"{len(lines)} lines in {start / RATE:.0f} s")
    print(f"Their ends are off by {errors.mean():.3f} s on average, and {errors.max():.3f} s at most.")
    if not errors.max() <= TOLERANCE:
        raise SystemExit(f"error: that is over {TOLERANCE} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="a wav file and its transcript")
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    if arguments.check:
        return check()
    if len(arguments.files) != 2:
        parser.error("expected a wav file and its transcript")
    wav, text = arguments.files
    lines = [line.strip() for line in text.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    for number, (line, (start, end)) in enumerate(
        zip(lines, time_lines(resample(wav.read_bytes()), lines), strict=True), 1
    ):
        print(f"{number}\n{clock(start)} --> {clock(end)}\n{html.escape(line, quote=False)}\n")


if __name__ == "__main__":
    main()
