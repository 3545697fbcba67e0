"""Seeded random problems, and their steps through losshead and through its peer."""

import importlib
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import losshead
import torch
import torch.nn.functional as F
from eager import torch_ctc, unfused_ctc, unfused_entropy, widened
from peers import DTYPES, Step, margin_targets, torch_quantize

# The most elements in a tensor, and the most steps that the slowest peer takes.
BUDGET = {"cpu": (2e7, 3e8), "cuda": (3e8, 3e11)}


@dataclass
class Problem:
    operation: str
    sizes: list[int]
    dtype: str
    ragged: bool
    batch_major: bool
    spread: float

    def flags(self) -> list[str]:
        return ["--ragged"] * self.ragged + ["--batch-major"] * self.batch_major

    def options(self) -> list[str]:
        sizes = ",".join(map(str, self.sizes))
        return [f"--{self.operation}={sizes}", f"--dtype={self.dtype}", f"--spread={self.spread}", *self.flags()]

    def normal(self, *shape: int, scale: float = 1) -> torch.Tensor:
        return (torch.randn(shape) * scale).to(DTYPES[self.dtype])

    def sequences(self, width: int, classes: int) -> tuple[torch.Tensor, torch.Tensor, list[int], list[int]]:
        frames, batch, *_, labels = self.sizes
        input = self.normal(frames, batch, width, scale=self.spread)
        if self.batch_major:
            input = input.transpose(0, 1).contiguous().transpose(0, 1)
        shares = [1, *(random.uniform(0.5, 1) if self.ragged else 1 for _ in range(batch - 1))]
        targets = torch.randint(1, classes, (batch, labels))
        return input, targets, [int(frames * it) for it in shares], [int(labels * it) for it in shares]

    def classes(self, rows: int, classes: int) -> torch.Tensor:
        return torch.randint(classes, (rows,)).masked_fill((torch.arange(rows) % 2 == 1) & self.ragged, -100)


def draw_sizes(operation: str) -> tuple[list[int], int, int]:
    """With the elements of the largest tensor, and the steps."""

    def size(least: int, most: int) -> int:
        return round(least * math.pow(most / least, random.random()))

    frames, batch, rows, classes, hidden = size(8, 5000), size(1, 256), size(1, 50000), size(3, 150000), size(16, 4096)
    labels, positives = max(1, int(frames * random.uniform(0.02, 0.35))), size(1, classes // 2)
    logits, lattice, largest = frames * batch * classes, 30 * frames * batch * labels, max(rows, hidden) * classes
    return {
        "ctc": ([frames, batch, classes, labels], logits, lattice),
        "align": ([frames, batch, classes, labels], logits, lattice),
        "linear-ctc": (
            [frames, batch, hidden, classes, labels],
            max(logits, hidden * max(classes, frames * batch)),
            lattice + logits * hidden // 10,
        ),
        "margin": ([rows, classes, positives], rows * classes, 10 * rows * classes * positives),
        "cross-entropy": ([rows, classes], rows * classes, 0),
        "linear-cross-entropy": ([rows, hidden, classes], max(largest, rows * hidden), rows * classes * hidden // 10),
        "matmul": ([rows, classes, hidden], max(largest, rows * hidden), rows * classes * hidden // 30),
        "quantize": ([rows, hidden], rows * hidden, 0),
    }[operation]


def draw(operation: str, device: str) -> Problem:
    while True:
        sizes, elements, steps = draw_sizes(operation)
        if elements <= BUDGET[device][0] and steps <= BUDGET[device][1]:
            break
    dtype = random.choice(["f32", "f32", "bf16", "f16", "f32" if operation == "quantize" else "f64"])
    ragged, batch_major = random.random() < 0.5, len(sizes) > 3 and random.random() < 0.5
    ragged = ragged and operation not in ("margin", "matmul", "quantize")
    return Problem(operation, sizes, dtype, ragged, batch_major, random.choice([1, 1, 8, 30]))


def trained(leaves: list[torch.Tensor], labels: list[Any], *losses: Callable[..., torch.Tensor]) -> list[Step]:
    leaves = [it.requires_grad_() for it in leaves]
    return [partial(lambda loss: torch.autograd.grad(loss(*leaves, *labels), leaves), loss) for loss in losses]


def steps(problem: Problem) -> list[Step]:
    """Ours and the peer's."""
    match problem.operation, problem.sizes:
        case "ctc", [_, _, classes, _]:
            input, *labels = problem.sequences(classes, classes)
            return trained([input], labels, partial(losshead.ctc_loss, input_kind="logits"), torch_ctc)
        case "linear-ctc", [_, _, hidden, classes, _]:
            input, *labels = problem.sequences(hidden, classes)
            layer = [input, problem.normal(classes, hidden, scale=hidden**-0.5)]
            return trained(layer, labels, losshead.linear_ctc_loss, unfused_ctc)
        case "margin", [rows, classes, positives]:
            input = problem.normal(rows, classes, scale=problem.spread)
            targets = margin_targets(rows, classes, positives, input.device.type)
            ours = losshead.multilabel_margin_loss
            return trained([input], [targets], ours, lambda x, y: F.multilabel_margin_loss(widened(x), y))
        case "cross-entropy", [rows, classes]:
            input = problem.normal(rows, classes, scale=problem.spread)
            return trained([input], [problem.classes(rows, classes)], losshead.cross_entropy, F.cross_entropy)
        case "linear-cross-entropy", [rows, hidden, classes]:
            layer = [
                problem.normal(rows, hidden, scale=problem.spread),
                problem.normal(classes, hidden, scale=hidden**-0.5),
            ]
            fused, labels = losshead.linear_cross_entropy, [problem.classes(rows, classes)]
            return trained(layer, labels, fused, unfused_entropy)
        case "align", [_, _, classes, _]:
            input, targets, frames, counts = problem.sequences(classes, classes)
            input, theirs = input.transpose(0, 1), importlib.import_module("torchaudio.functional").forced_align
            samples = [
                (widened(input[at, None, : frames[at]]).contiguous(), targets[at, None, : max(1, counts[at])])
                for at in range(len(input))
            ]
            return [
                partial(losshead.forced_align, input, targets, frames, counts),
                lambda: [theirs(*it) for it in samples],
            ]
        case "matmul", [m, n, k]:
            input, weight, bias = problem.normal(m, k), problem.normal(n, k), problem.normal(n)
            return [partial(losshead.matmul, input, weight.T, bias=bias), partial(F.linear, input, weight, bias)]
        case _:
            input = problem.normal(*problem.sizes)
            return [partial(losshead.quantize, input, scaling="row"), partial(torch_quantize, input)]
