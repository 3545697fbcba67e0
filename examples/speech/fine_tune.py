"""Fine-tunes wav2vec2 on a hurried synthetic voice, with losshead in place of PyTorch's CTC.

Needs espeak-ng and sox, and `pip install . transformers`. It takes a few minutes on two CPU cores.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import losshead
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor
from voice import MODEL, RATE, synthesise

SENTENCES = [
    "THE KETTLE BOILED TWICE",
    "NINE GEESE CROSSED THE BRIDGE",
    "PLEASE OIL THE GARDEN GATE",
    "HER VIOLIN NEEDS NEW STRINGS",
]
COMPARED_STEPS, STEPS = 3, 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(audio: torch.Tensor, labels: torch.Tensor) -> Iterator[Any]:
    """Yields the model's output at each step. There is no dropout, so that two runs can be compared."""
    model: Any = Wav2Vec2ForCTC.from_pretrained(MODEL)
    model.to(DEVICE).eval().freeze_feature_encoder()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    while True:
        output = model(audio.to(DEVICE), labels=labels.to(DEVICE))
        optimizer.zero_grad()
        output.loss.backward()
        optimizer.step()
        yield output


def main() -> None:
    processor: Any = Wav2Vec2Processor.from_pretrained(MODEL)
    speech = [synthesise(sentence.lower(), "en-gb-scotland", 230) for sentence in SENTENCES]
    audio = processor(speech, sampling_rate=RATE, padding=True, return_tensors="pt").input_values
    text = processor.tokenizer(SENTENCES, padding=True, return_tensors="pt")
    labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)

    theirs = [output.loss.item() for output in itertools.islice(train(audio, labels), COMPARED_STEPS)]
    with losshead.patch():
        for step, output in zip(range(STEPS), train(audio, labels), strict=False):
            beside = f", PyTorch's {theirs[step]:.4f}" if step < COMPARED_STEPS else ""
            print(f"step {step:2}: loss {output.loss.item():.4f}{beside}")
            if step in (0, STEPS - 1):
                print("  heard:", *processor.batch_decode(output.logits.argmax(2)), sep="\n    ")


if __name__ == "__main__":
    main()
