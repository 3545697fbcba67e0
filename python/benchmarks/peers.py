"""Times losshead and PyTorch in one run, on the workloads of `losshead bench`.

    python python/benchmarks/peers.py target/release/losshead --device cuda [bench options]

A peer's GPU time is the sum of its kernels and copies, which leaves out the gaps that ours
includes. Matmul and quantize replay a graph, as we do. A peer's CPU time is wall time, with as many
threads as ours. Its memory is the least that any peer needs besides its result. eager.py has the
peers of cross-entropy and of the heads.
"""

import argparse
import collections
import itertools
import json
import math
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.nn.functional import ctc_loss, linear, multilabel_margin_loss
from torch.profiler import ProfilerActivity, profile

Step = Callable[[], object]
FOOTPRINT = 128 << 20
MOST_COPIES = 128
# Microseconds after which a slow CPU peer is not timed again.
PATIENCE = 1e6
E4M3 = torch.float8_e4m3fn
DTYPES = {"f8e4m3": E4M3, "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
Peers = Iterator[tuple[str, Step]]


def copies(size: int) -> int:
    """How many sets of tensors to rotate, if each has this many bytes."""
    return min(MOST_COPIES, -(-FOOTPRINT // size))


def rotating_inputs(*shape: int, device: str) -> Iterator[torch.Tensor]:
    count = copies(8 * math.prod(shape))
    return itertools.cycle([torch.randn(shape, device=device, requires_grad=True) for _ in range(count)])


def margin_targets(rows: int, classes: int, labels: int, device: str) -> torch.Tensor:
    targets = torch.rand(rows, classes, device=device).argsort(1)
    targets[:, labels:] = -1
    return targets


def margin_peers(rows: int, classes: int, labels: int, device: str) -> Peers:
    inputs = rotating_inputs(rows, classes, device=device)
    targets = margin_targets(rows, classes, labels, device)

    def step() -> object:
        scores = next(inputs)
        return torch.autograd.grad(multilabel_margin_loss(scores, targets), scores)

    yield "PyTorch", step


def ctc_peers(frames: int, batch: int, classes: int, labels: int, device: str) -> Peers:
    """Each way that PyTorch gives the loss and the gradient from f32 logits."""
    inputs = rotating_inputs(frames, batch, classes, device=device)
    padded = torch.randint(1, classes, (batch, labels), device=device)
    flat = padded.flatten().int().cpu()
    lengths = [frames] * batch, [labels] * batch
    length_tensors = torch.tensor(lengths[0]), torch.tensor(lengths[1])

    def through_autograd(targets: torch.Tensor) -> object:
        logits = next(inputs)
        return torch.autograd.grad(ctc_loss(logits.log_softmax(2), targets, *length_tensors), logits)

    def bare(deterministic: bool) -> object:
        return torch._cudnn_ctc_loss(next(inputs).detach(), flat, *lengths, 0, deterministic, False)

    yield "PyTorch", lambda: through_autograd(padded)
    if device != "cpu" and torch._use_cudnn_ctc_loss(next(inputs), flat, *lengths, 0):
        yield "PyTorch with cuDNN", lambda: through_autograd(flat)
        yield "cuDNN, deterministic", lambda: bare(deterministic=True)
        yield "cuDNN", lambda: bare(deterministic=False)


def matmul_peers(m: int, n: int, k: int, device: str, dtype: torch.dtype) -> Peers:
    output = torch.bfloat16 if dtype == E4M3 else dtype
    count = copies((m + n) * k * dtype.itemsize + m * n * output.itemsize)
    layers = itertools.cycle([[torch.randn(rows, k, device=device).to(dtype) for rows in (m, n)] for _ in range(count)])
    bias, one = torch.randn(n, device=device, dtype=output), torch.ones((), device=device)

    def scaled(inputs: torch.Tensor, weight: torch.Tensor) -> object:
        return torch._scaled_mm(inputs, weight.T, one, one, bias, out_dtype=output)

    def plain(inputs: torch.Tensor, weight: torch.Tensor) -> object:
        return linear(inputs, weight, bias)

    if dtype != E4M3:
        yield "PyTorch", lambda: plain(*next(layers))
    elif n % 16 == 0 and k % 16 == 0:
        yield "PyTorch", lambda: scaled(*next(layers))


def torch_quantize(values: torch.Tensor) -> object:
    scales = values.abs().amax(1, keepdim=True).float() / torch.finfo(E4M3).max
    return (values / scales).to(E4M3), scales


def quantize_peers(rows: int, columns: int, device: str, dtype: torch.dtype) -> Peers:
    count = copies(rows * columns * (dtype.itemsize + 1))
    inputs = itertools.cycle([torch.randn(rows, columns, device=device, dtype=dtype) for _ in range(count)])

    yield "PyTorch", lambda: torch_quantize(next(inputs))


LOSSES: dict[str, Callable[..., Peers]] = {"ctc": ctc_peers, "margin": margin_peers}
PRODUCTS: dict[str, Callable[..., Peers]] = {"matmul": matmul_peers, "quantize": quantize_peers}


def gpu_microseconds(step: Step, calls: int = 5) -> float:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in trace.key_averages()) / calls


def queued_microseconds(step: Step, calls: int, waits: bool) -> float:
    """The median of seven trials of the time for one call, with or without the GPU's part."""
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if waits:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times)


def graph_microseconds(step: Step, size: int) -> float:
    """Like `losshead bench`, it rotates results too, and replays for 20 ms at a time."""
    graph, calls = torch.cuda.CUDAGraph(), copies(size) * -(-8 // copies(size))
    with torch.cuda.graph(graph):
        results = collections.deque((step() for _ in range(calls)), maxlen=copies(size))
    rounds = math.ceil(2e4 / queued_microseconds(graph.replay, 1, waits=True))
    del results
    return queued_microseconds(graph.replay, rounds, waits=True) / calls


def cpu_microseconds(step: Step, calls: int = 5) -> float:
    times: list[float] = []
    while len(times) < calls and sum(times) < PATIENCE:
        start = time.perf_counter()
        step()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def extra_mib(step: Step) -> float:
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return float(torch.cuda.max_memory_allocated() - held) / 2**20


def time_peers(workload: str, device: str) -> tuple[dict[str, float], float | None, float | None]:
    """Each peer's time, and on a GPU the least extra MiB and the least host time."""
    (operation, *_, dtype_name), sizes = workload.split(), [int(size) for size in re.findall(r"=(\d+)", workload)]
    dtype = DTYPES[dtype_name]
    if operation not in LOSSES | PRODUCTS:
        return {}, None, None
    if operation in LOSSES:
        peers, result_bytes = LOSSES[operation](*sizes, device), math.prod(sizes[:-1]) * 4
    else:
        peers = PRODUCTS[operation](*sizes, device, dtype)
        result_bytes = sizes[0] * sizes[1] * (max(dtype.itemsize, 2) if operation == "matmul" else 1)
    if device == "cpu":
        return {name: cpu_microseconds(step) for name, step in peers}, None, None
    times, memory, host = {}, [], []
    for name, step in peers:
        step()
        memory.append(extra_mib(step) - result_bytes / 2**20)
        if operation in LOSSES:
            times[name] = gpu_microseconds(step)
        else:
            input_bytes = (sum(sizes[:2]) * sizes[2] if operation == "matmul" else math.prod(sizes)) * dtype.itemsize
            times[name] = graph_microseconds(step, input_bytes + result_bytes)
            host.append(queued_microseconds(step, 20, waits=False))
    return times, min(memory, default=None), min(host, default=None)


def cell(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", help="the losshead executable")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--json", type=Path, help="write the figures here, for chart.py")
    arguments, options = parser.parse_known_args()
    ours = json.loads(
        subprocess.check_output([arguments.command, "bench", "--json", "--device", arguments.device, *options])
    )
    if threads := re.search(r"(\d+) threads", ours["device"]):
        torch.set_num_threads(int(threads[1]))
    torch.manual_seed(0)

    print(f"{ours['device']}, PyTorch {torch.__version__}; times in microseconds\n")
    print("| Workload | Ours | Floor | Best peer | Its time | Lead | MiB | Peer's MiB | Host | Peer's host |")
    print("|---" * 10 + "|")
    leads: dict[str, list[float]] = {}
    for row in ours["rows"]:
        times, memory, host = time_peers(row["workload"], arguments.device)
        peer = ["none", "-", "-"]
        if times:
            best = min(times, key=times.__getitem__)
            row["peer"], lead = times[best], times[best] / row["time"]
            leads.setdefault(row["workload"].split()[0], []).append(lead)
            peer = [best, cell(times[best]), f"{lead:.2f}x"]
        costs = map(cell, [row["workspace_bytes"] / 2**20, memory, row["host"], host])
        print("|", " | ".join([row["workload"], cell(row["time"]), cell(row["floor"]), *peer, *costs]), "|", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps({**ours, "torch": torch.__version__}, indent=1) + "\n")
    for operation, found in leads.items():
        print(f"\n{operation}: geometric mean {statistics.geometric_mean(found):.2f}x, least {min(found):.2f}x")


if __name__ == "__main__":
    main()
