"""Trains distilgpt2 for a few steps with the fused head and without it, and prints both losses.

Needs `pip install . transformers`.
"""

from collections.abc import Callable
from typing import Any

import losshead
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
LINES = [
    "The lighthouse keeper counted eleven ships before breakfast.",
    "Nobody had told the geese about the new bridge, so they swam under it as before.",
    "Salt keeps.",
]
STEPS = 5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def unfused(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1), target.flatten())


def train(head: Callable[..., torch.Tensor], text: Any) -> list[float]:
    """There is no dropout, so that two runs can be compared."""
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    model.to(DEVICE).eval()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5), []
    target = text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:]
    for _ in range(STEPS):
        hidden = model.transformer(**text).last_hidden_state[:, :-1]
        loss = head(hidden, model.lm_head.weight, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    text = tokenizer(LINES, padding=True, return_tensors="pt").to(DEVICE)
    for step, pair in enumerate(zip(train(losshead.linear_cross_entropy, text), train(unfused, text), strict=True)):
        print(f"step {step}: fused {pair[0]:.5f}, unfused {pair[1]:.5f}")


if __name__ == "__main__":
    main()
