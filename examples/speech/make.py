"""Makes this folder's emissions: a real speech model listens to the transcript, synthesised.

Needs espeak-ng and sox, and `pip install torch transformers numpy`.
"""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor
from voice import MODEL, RATE, synthesise

FOLDER = Path(__file__).parent


def main() -> None:
    text = (FOLDER / "transcript.txt").read_text(encoding="utf-8")
    processor = Wav2Vec2Processor.from_pretrained(MODEL)
    audio = processor(synthesise(text), sampling_rate=RATE, return_tensors="pt").input_values
    with torch.no_grad():
        logits = Wav2Vec2ForCTC.from_pretrained(MODEL)(audio).logits[0]
    np.save(FOLDER / "emissions.npy", logits.numpy())
    (FOLDER / "vocab.json").write_text(json.dumps(processor.tokenizer.get_vocab()) + "\n")

    spoken = "".join(letter for letter in " ".join(text.upper().split()) if letter not in ",.")
    target = torch.tensor(processor.tokenizer(spoken).input_ids)
    log_probs = logits.double().log_softmax(1)
    lengths = torch.tensor(len(logits)), torch.tensor(len(target))
    loss = torch.nn.functional.ctc_loss(log_probs, target, *lengths, reduction="sum")
    print(f"heard: {processor.decode(logits.argmax(1))}\nPyTorch's loss in float64: {loss.item()!r}")


if __name__ == "__main__":
    main()
