"""Times losshead and PyTorch in one run, on the workloads of `losshead bench`.

    python python/benchmarks/peers.py target/release/losshead --device cuda [bench options]

A peer's GPU time is the sum of its kernels and copies, which leaves out the gaps that ours
includes. Its CPU time is wall time, with as many threads as ours. Its memory is the least that any
peer needs besides the gradient.
"""

import argparse
import itertools
import json
import math
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator

import torch
from torch.nn.functional import ctc_loss, multilabel_margin_loss
from torch.profiler import ProfilerActivity, profile

Step = Callable[[], object]
FOOTPRINT = 128 << 20
MOST_COPIES = 128
# Microseconds after which a slow CPU peer is not timed again.
PATIENCE = 1e6
Peers = Iterator[tuple[str, Step]]


def rotating_inputs(*shape: int, device: str) -> Iterator[torch.Tensor]:
    copies = min(MOST_COPIES, -(-FOOTPRINT // (8 * math.prod(shape))))
    return itertools.cycle([torch.randn(shape, device=device, requires_grad=True) for _ in range(copies)])


def margin_peers(rows: int, classes: int, labels: int, device: str) -> Peers:
    inputs = rotating_inputs(rows, classes, device=device)
    targets = torch.rand(rows, classes, device=device).argsort(1)
    targets[:, labels:] = -1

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

    def through_autograd(targets: torch.Tensor) -> object:
        logits = next(inputs)
        return torch.autograd.grad(ctc_loss(logits.log_softmax(2), targets, *lengths), logits)

    def bare(deterministic: bool) -> object:
        return torch._cudnn_ctc_loss(next(inputs).detach(), flat, *lengths, 0, deterministic, False)

    yield "PyTorch", lambda: through_autograd(padded)
    if device != "cpu" and torch._use_cudnn_ctc_loss(next(inputs), flat, *lengths, 0):
        yield "PyTorch with cuDNN", lambda: through_autograd(flat)
        yield "cuDNN, deterministic", lambda: bare(deterministic=True)
        yield "cuDNN", lambda: bare(deterministic=False)


PEERS: dict[str, Callable[..., Peers]] = {"ctc": ctc_peers, "margin": margin_peers}


def gpu_microseconds(step: Step, calls: int = 5) -> float:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in trace.key_averages()) / calls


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
    return (torch.cuda.max_memory_allocated() - held) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", help="the losshead executable")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    arguments, options = parser.parse_known_args()
    ours = json.loads(
        subprocess.check_output([arguments.command, "bench", "--json", "--device", arguments.device, *options])
    )
    if threads := re.search(r"(\d+) threads", ours["device"]):
        torch.set_num_threads(int(threads[1]))
    torch.manual_seed(0)

    print(f"{ours['device']}, PyTorch {torch.__version__}; times in microseconds\n")
    print("| Workload | Ours | Floor | Best peer | Its time | Lead | Workspace MiB | Peer's MiB |")
    print("|---" * 8 + "|")
    leads: dict[str, list[float]] = {}
    for row in ours["rows"]:
        operation = row["workload"].split()[0]
        sizes = [int(size) for size in re.findall(r"=(\d+)", row["workload"])]
        gradient_mib = math.prod(sizes[:-1]) * 4 / 2**20
        times, memory = {}, []
        for name, step in PEERS[operation](*sizes, arguments.device):
            if not threads:
                step()
                memory.append(extra_mib(step) - gradient_mib)
            times[name] = cpu_microseconds(step) if threads else gpu_microseconds(step)
        best = min(times, key=times.__getitem__)
        lead = times[best] / row["time"]
        leads.setdefault(operation, []).append(lead)
        cells = [
            row["workload"],
            f"{row['time']:.1f}",
            f"{row['floor']:.1f}",
            best,
            f"{times[best]:.1f}",
            f"{lead:.1f}x",
        ]
        cells += [f"{row['workspace_bytes'] / 2**20:.1f}", f"{min(memory):.1f}" if memory else "-"]
        print("|", " | ".join(cells), "|", flush=True)
    for operation, found in leads.items():
        print(f"\n{operation}: geometric mean {statistics.geometric_mean(found):.1f}x, least {min(found):.1f}x")


if __name__ == "__main__":
    main()
