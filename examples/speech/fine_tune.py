"""Fine-tunes wav2vec2 on a hurried synthetic voice, with losshead in place of PyTorch's CTC.

It patches the loss within transformers, or with --fused takes the last layer and the loss in one call.

Needs espeak-ng and sox, and `pip install . transformers`. It takes a few minutes on two CPU cores.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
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


def own_loss(model: Any, audio: torch.Tensor, labels: torch.Tensor) -> Any:
    return model(audio, labels=labels).loss


def fused_loss(model: Any, audio: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    features = model.wav2vec2(audio).last_hidden_state.transpose(0, 1)
    lengths = [len(features)] * len(labels), (labels >= 0).sum(1)
    head = model.lm_head
    return losshead.linear_ctc_loss(features, head.weight, labels, *lengths, linear_bias=head.bias, reduction="sum")


def train(loss_of: Callable[..., Any], audio: torch.Tensor, labels: torch.Tensor) -> Iterator[tuple[Any, float]]:
    """Yields the model and its loss before each step. There is no dropout, so that two runs can be compared."""
    model: Any = Wav2Vec2ForCTC.from_pretrained(MODEL)
    model.to(DEVICE).eval().freeze_feature_encoder()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    while True:
        loss = loss_of(model, audio, labels)
        yield model, loss.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fused", action="store_true")
    loss_of = fused_loss if parser.parse_args().fused else own_loss
    processor: Any = Wav2Vec2Processor.from_pretrained(MODEL)
    speech = [synthesise(sentence.lower(), "en-gb-scotland", 230) for sentence in SENTENCES]
    audio = processor(speech, sampling_rate=RATE, padding=True, return_tensors="pt").input_values.to(DEVICE)
    text = processor.tokenizer(SENTENCES, padding=True, return_tensors="pt")
    labels = text.input_ids.masked_fill(text.attention_mask == 0, -100).to(DEVICE)

    theirs = [loss for _, loss in itertools.islice(train(own_loss, audio, labels), COMPARED_STEPS)]
    with losshead.patch():
        for step, (model, loss) in zip(range(STEPS), train(loss_of, audio, labels), strict=False):
            beside = f", PyTorch's {theirs[step]:.4f}" if step < COMPARED_STEPS else ""
            print(f"step {step:2}: loss {loss:.4f}{beside}")
            if step in (0, STEPS - 1):
                print("  heard:", *processor.batch_decode(model(audio).logits.argmax(2)), sep="\n    ")


if __name__ == "__main__":
    main()
