"""Times the Python package and PyTorch in one run, as wall time in an eager loop.

    python python/benchmarks/eager.py --device cuda [ctc margin ...]

A loss's time includes its backward pass. The contenders take turns, and each time is the median of seven trials.
With --kernels it also gives the sum of each one's kernels and copies, and its peak memory. Liger is timed if installed,
and `align` needs torchaudio.
"""

import argparse
import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import losshead
import torch
import torch.nn.functional as F
from peers import E4M3, Step, extra_mib, gpu_microseconds, margin_targets, rotating_inputs

CTC = [
    (150, 64, 28, 40),
    (800, 32, 32, 200),
    (400, 64, 1024, 80),
    (250, 64, 5000, 30),
    (32, 256, 37, 10),
    (40, 256, 6625, 12),
    (4000, 8, 32, 1000),
    (500, 1, 32, 100),
]
MARGIN = [(256, 80, 3), (4096, 1000, 10), (1024, 8921, 16), (256, 32768, 64), (1024, 4096, 1024)]
CHANGING = [(800, 32, 32, 200), (400, 64, 1024, 80), (250, 64, 5000, 30), (1500, 16, 500, 120), (3000, 32, 32, 700)]
ENTROPY = {
    "cuda": [(16384, 50257), (8192, 32768), (8192, 128256)],
    "cpu": [(1024, 50257), (1024, 32768), (512, 128256)],
}
LINEAR_CTC = [(250, 64, 512, 5000, 30), (40, 256, 128, 6625, 12), (750, 32, 1024, 32768, 100)]
# The last figure is the share of the tokens that is ignored.
LINEAR_ENTROPY: dict[str, list[tuple[int, int, int, float]]] = {
    "cuda": [(16384, 768, 50257, 0), (16384, 1024, 151936, 0), (8192, 4096, 128256, 0), (8192, 4096, 128256, 0.5)],
    "cpu": [(1024, 768, 50257, 0)],
}
ALIGN = [(500, 1, 100), (3000, 1, 800), (30000, 1, 8000), (500, 64, 100)]
MATMUL = [(16, 4096, 4096), (512, 1024, 1024), (4096, 50257, 768)]
# Seconds for one trial, and after which a slow contender is not timed again.
TRIAL, PATIENCE = 0.02, 1.0

# Each workload's name, our contenders, and the peers.
Rows = Iterator[tuple[object, dict[str, Step], dict[str, Step]]]


def race(steps: dict[str, Step], device: str) -> dict[str, float]:
    """Microseconds for each step."""

    def seconds(step: Step, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    first = {name: seconds(step, 1) for name, step in steps.items()}
    is_slow = {name: "cpu" in device + name and first[name] > PATIENCE for name in steps}
    times = {name: [first[name] if is_slow[name] else seconds(step, 3)] for name, step in steps.items()}
    for _, (name, step) in itertools.product(range(7), steps.items()):
        if sum(times[name]) < PATIENCE:
            times[name].append(seconds(step, max(1, int(TRIAL / times[name][-1]))))
    return {name: statistics.median(found[-7:]) * 1e6 for name, found in times.items()}


def with_backward(inputs: Iterator[torch.Tensor], loss: Callable[..., torch.Tensor], *labels: Any) -> Step:
    def step() -> object:
        input = next(inputs)
        return torch.autograd.grad(loss(input, *labels), input)

    return step


def after_log_softmax(loss: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda logits, *labels: loss(logits.log_softmax(2), *labels)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """torch's CTC and margin losses lack 16-bit types, and its cross-entropy gives no f32 loss from them."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def torch_ctc(logits: torch.Tensor, *labels: Any) -> torch.Tensor:
    return F.ctc_loss(logits.log_softmax(2, torch.promote_types(logits.dtype, torch.float32)), *labels)


def unfused_ctc(input: torch.Tensor, weight: torch.Tensor, *labels: Any) -> torch.Tensor:
    return torch_ctc(F.linear(input, weight), *labels)


def unfused_entropy(input: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(widened(F.linear(input, weight)), target)


class Nothing(torch.autograd.Function):
    """The least that a loss in Python can cost."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(input)
        return input.new_empty(())

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(ctx.saved_tensors[0])


def ctc(device: str) -> Rows:
    for frames, batch, classes, labels in CTC:
        step = partial(with_backward, rotating_inputs(frames, batch, classes, device=device))
        padded, lengths = (
            torch.randint(1, classes, (batch, labels), device=device),
            ([frames] * batch, [labels] * batch),
        )
        ours = {
            "logits": step(partial(losshead.ctc_loss, input_kind="logits"), padded, *lengths),
            "swap": step(after_log_softmax(losshead.ctc_loss), padded, *lengths),
        }
        peers = {"PyTorch": step(after_log_softmax(F.ctc_loss), padded, *lengths)}
        if device == "cuda":
            peers["with cuDNN"] = step(after_log_softmax(F.ctc_loss), padded.flatten().int().cpu(), *lengths)
        yield (frames, batch, classes, labels), ours, peers


def margin(device: str) -> Rows:
    for rows, classes, labels in MARGIN:
        step = partial(with_backward, rotating_inputs(rows, classes, device=device))
        targets = margin_targets(rows, classes, labels, device)
        ours = {"ours": step(losshead.multilabel_margin_loss, targets), "empty Function": step(Nothing.apply)}
        yield (rows, classes, labels), ours, {"PyTorch": step(F.multilabel_margin_loss, targets)}


def changing(device: str) -> Rows:
    """Concatenated targets in 16 batches of different shapes, each at most the given one. A step takes them all."""

    def steps(batches: list[tuple[torch.Tensor, ...]], loss: Callable[..., torch.Tensor], place: str) -> Step:
        each = [with_backward(itertools.repeat(x), loss, y, *(it.to(place) for it in rest)) for x, y, *rest in batches]
        return lambda: [step() and None for step in each]

    for shape in CHANGING:
        batches: list[tuple[torch.Tensor, ...]] = []
        for size in torch.linspace(0.5, 1, 16).tolist():
            shares = size * torch.cat([torch.ones(1), torch.rand(shape[1] - 1) / 2 + 0.5])
            frames, labels = (shares * shape[0]).long(), (shares * shape[3]).long()
            logits = torch.randn(int(frames[0]), *shape[1:3], device=device, requires_grad=True)
            batches.append((logits, torch.randint(1, shape[2], (int(labels.sum()),), device=device), frames, labels))
        loss = partial(losshead.ctc_loss, input_kind="logits")
        ours = {"device lengths": steps(batches, loss, device), "host lengths": steps(batches, loss, "cpu")}
        yield shape, ours, {"PyTorch": steps(batches, after_log_softmax(F.ctc_loss), device)}


def usual_dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def fused_peers(
    loss: Callable[..., torch.Tensor], in_liger: str, device: str
) -> dict[str, Callable[..., torch.Tensor]]:
    if device == "cpu":
        return {}
    torch.compiler.reset()
    peers = {"torch.compile": torch.compile(loss, dynamic=False)}
    if importlib.util.find_spec("liger_kernel"):
        peers["Liger"] = getattr(importlib.import_module("liger_kernel.transformers.functional"), in_liger)
    return peers


def entropy(device: str) -> Rows:
    for shape, dtype in [((256, 1000), torch.float32), *((it, usual_dtype(device)) for it in ENTROPY[device])]:
        target = torch.randint(shape[1], shape[:1], device=device)
        fused = fused_peers(lambda x, y: F.cross_entropy(x.float(), y), "liger_cross_entropy", device)
        losses: dict[str, Callable[..., torch.Tensor]] = {
            "ours": losshead.cross_entropy,
            "PyTorch": F.cross_entropy,
            **fused,
        }
        # Each has its own input, since Liger overwrites it.
        inputs = (itertools.repeat(torch.randn(shape, device=device, dtype=dtype, requires_grad=True)) for _ in losses)
        steps = {name: with_backward(next(inputs), loss, target) for name, loss in losses.items()}
        yield shape, {"ours": steps.pop("ours")}, steps


def head_step(layer: tuple[torch.Tensor, ...], loss: Callable[..., torch.Tensor], *labels: Any) -> Step:
    return lambda: torch.autograd.grad(loss(*layer, *labels), layer)


def new_layer(rows: tuple[int, ...], hidden: int, classes: int, device: str) -> tuple[torch.Tensor, ...]:
    input, weight = (
        torch.randn(it, device=device, dtype=usual_dtype(device)) for it in ((*rows, hidden), (classes, hidden))
    )
    return input.requires_grad_(), (weight * 2 / hidden**0.5).requires_grad_()


def linear_ctc(device: str) -> Rows:
    for shape in LINEAR_CTC if device == "cuda" else LINEAR_CTC[:2]:
        frames, batch, hidden, classes, width = shape
        step = partial(head_step, new_layer((frames, batch), hidden, classes, device))
        labels = torch.randint(1, classes, (batch, width), device=device), [frames] * batch, [width] * batch
        yield shape, {"ours": step(losshead.linear_ctc_loss, *labels)}, {"PyTorch": step(unfused_ctc, *labels)}


def linear_entropy(device: str) -> Rows:
    for shape in LINEAR_ENTROPY[device]:
        rows, hidden, classes, ignored = shape
        step = partial(head_step, new_layer((rows,), hidden, classes, device))
        target = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored, -100).to(device)
        peers = {"PyTorch": unfused_entropy, **fused_peers(unfused_entropy, "liger_fused_linear_cross_entropy", device)}
        yield (
            shape,
            {"ours": step(losshead.linear_cross_entropy, target)},
            {name: step(it, target) for name, it in peers.items()},
        )


def align(device: str) -> Rows:
    """torchaudio takes one sample at a time. For a single one, its CPU is a peer on either device."""
    theirs = importlib.import_module("torchaudio.functional").forced_align

    def in_turn(samples: list[tuple[torch.Tensor, ...]]) -> object:
        return [theirs(*sample) for sample in samples]

    for frames, batch, labels in ALIGN:
        tensors = torch.randn(batch, frames, 32).log_softmax(2), torch.randint(1, 32, (batch, labels)).int()
        peers: dict[str, Step] = {}
        for place in {device, "cpu"} if batch == 1 else {device}:
            samples = list(zip(*(it.to(place).split(1) for it in tensors), strict=True))
            peers[f"torchaudio on {place}"] = partial(in_turn, samples)
        yield (
            (frames, batch, labels),
            {"ours": partial(losshead.forced_align, tensors[0].to(device), tensors[1].to(device))},
            peers,
        )


def matmul(device: str) -> Rows:
    dtype = usual_dtype(device)
    for m, n, k in MATMUL if device == "cuda" else MATMUL[:2]:
        input, weight, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in ((m, k), (n, k), (n,)))
        ours: dict[str, Step] = {"ours": partial(losshead.matmul, input, weight.T, bias=bias)}
        yield (m, n, k), ours, {"PyTorch": partial(F.linear, input, weight, bias)}
        if device == "cuda" and n % 16 == 0:
            a, b, one = input.to(E4M3), weight.to(E4M3).T, torch.ones((), device=device)
            ours = {"ours": partial(losshead.matmul, a, b, bias=bias, scale_a=one, scale_b=one)}
            yield (m, n, k, "FP8"), ours, {"PyTorch": partial(torch._scaled_mm, a, b, one, one, bias, out_dtype=dtype)}


def main() -> None:
    groups = {
        group.__name__: group for group in (ctc, margin, changing, entropy, linear_ctc, linear_entropy, matmul, align)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(groups), help=", ".join(groups))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--kernels", action="store_true", help="on a GPU, add kernel time and memory")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    machine = torch.cuda.get_device_name() if arguments.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"{machine}, PyTorch {torch.__version__}; times in microseconds")
    for group in arguments.groups:
        leads: dict[str, list[float]] = {}
        print(f"\n{group}")
        for workload, ours, peers in groups[group](arguments.device):
            times = race(ours | peers, arguments.device)
            for name in ours:
                leads.setdefault(name, []).append(min(times[peer] for peer in peers) / times[name])
            cells = [f"{name} {times[name]:.0f} ({leads[name][-1]:.1f}x)" for name in ours]
            cells += [f"{name} {times[name]:.0f}" for name in peers]
            print(f"  {workload}:", ", ".join(cells), flush=True)
            if arguments.kernels:
                costs = (
                    f"{name} {gpu_microseconds(it):.0f}, {extra_mib(it):.0f} MiB" for name, it in (ours | peers).items()
                )
                print("    kernels:", "; ".join(costs))
        for name, found in leads.items():
            print(f"  {name}: geometric mean {statistics.geometric_mean(found):.2f}x, least {min(found):.2f}x")


if __name__ == "__main__":
    main()
