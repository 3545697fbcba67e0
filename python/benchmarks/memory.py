"""Calls every operation with shapes that keep changing, and prints the memory in use after each tenth.

python python/benchmarks/memory.py --device cuda
"""

import argparse
import os
import random
from pathlib import Path

import losshead
import torch


def call_each() -> int:
    """Returns the number of calls."""
    frames, batch, classes, hidden = (random.randint(4, most) for most in (60, 8, 300, 40))
    logits, features = (torch.randn(frames, batch, it, requires_grad=True) for it in (classes, hidden))
    weight, targets = torch.randn(classes, hidden, requires_grad=True), torch.randint(1, classes, (batch, frames // 2))
    lengths = [frames] * batch, [frames // 2] * batch
    losses = [
        losshead.ctc_loss(logits, targets, *lengths, input_kind="logits"),
        losshead.linear_ctc_loss(features, weight, targets, *lengths),
        losshead.multilabel_margin_loss(logits[0], targets),
        losshead.cross_entropy(logits[0], targets[:, 0]),
        losshead.linear_cross_entropy(features[0], weight, targets[:, 0]),
    ]
    torch.autograd.backward(losses)
    with torch.no_grad():
        others = [
            losshead.forced_align(logits.transpose(0, 1), targets),
            losshead.matmul(features.flatten(0, 1), weight.T),
            losshead.quantize(weight),
        ]
    return len(losses) + len(others)


def mib_in_use(device: str) -> str:
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
    return f"host {host >> 20} MiB, GPU {(total - free) >> 20} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--calls", type=int, default=100_000)
    arguments = parser.parse_args()
    random.seed(0)
    torch.set_default_device(arguments.device)
    calls = 0
    for tenth in range(1, 11):
        while calls < arguments.calls * tenth // 10:
            calls += call_each()
        print(f"{calls} calls: {mib_in_use(arguments.device)}", flush=True)


if __name__ == "__main__":
    main()
