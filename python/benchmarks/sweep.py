"""Times seeded random problems that nobody tuned for, through every interface, and lists the worst.

    python python/benchmarks/sweep.py target/release/losshead --device cuda

Each runs through PyTorch and the easy call beside its peer, and through a plan beside its floor. With --candle, all but
alignment run through that too. One sample of each CTC and alignment problem goes through the command, beside a script.
Alignment needs torchaudio.
"""

import argparse
import importlib.util
import json
import random
import statistics
import subprocess
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from command import time_command
from eager import Nothing, race
from problems import Problem, draw, steps, trained

# Microseconds over an empty autograd function that count as parity, and the lead that counts as level.
PARITY, LEVEL = 30, 1 / 1.1
# Each interface, and its peer. A plan is timed without the host, so it stands beside its floor alone.
INTERFACES = {"pytorch": "peer", "easy": "peer", "candle": "peer", "command": "script"}
WITHOUT_BACKWARD = "matmul", "quantize", "align"

Row = dict[str, Any]


def through_pytorch(problem: Problem, device: str) -> dict[str, float]:
    with torch.device(device):
        (ours, peer), input = steps(problem), torch.zeros(1)
    has_backward = problem.operation not in WITHOUT_BACKWARD
    empty = trained([input], [], Nothing.apply)[0] if has_backward else partial(Nothing.apply, input)
    return race({"pytorch": ours, "peer": peer, "empty": empty}, device)


def measure(problem: Problem, command: str, candle: str | None, device: str) -> Row:
    times = through_pytorch(problem, device) | time_command(problem, command, device)
    bench = [command, "bench", "--json", "--device", device, *problem.options()]
    (row,) = json.loads(subprocess.run(bench, check=True, capture_output=True).stdout)["rows"]
    times |= {"plan": row["time"], "easy": row["easy"], "floor": row["floor"]}
    if candle and problem.operation != "align":
        options = [device, problem.operation, ",".join(map(str, problem.sizes)), problem.dtype, str(problem.spread)]
        times["candle"] = float(subprocess.check_output([candle, *options, *problem.flags()]))
    return {**asdict(problem), **times, "name": " ".join(problem.options())}


def lead(row: Row, interface: str) -> float:
    return float(row[INTERFACES[interface]] / row[interface])


def is_behind(row: Row, interface: str) -> bool:
    return lead(row, interface) < LEVEL and not (interface == "pytorch" and row[interface] <= row["empty"] + PARITY)


def line(row: Row) -> str:
    times = (
        f"{name} {row[name]:.1f}"
        for name in (*INTERFACES, "peer", "script", "start-up", "empty", "plan", "floor")
        if name in row
    )
    return f"{row['name']}: {', '.join(times)}"


def report(operation: str, rows: list[Row]) -> None:
    print(f"\n{operation}, with times in microseconds")
    for interface in (it for it in INTERFACES if it in rows[0]):
        ranked = sorted(rows, key=lambda row: (not is_behind(row, interface), lead(row, interface)))
        mean = statistics.geometric_mean(lead(row, interface) for row in rows)
        behind = sum(is_behind(row, interface) for row in rows)
        print(f"  {interface}: geometric mean {mean:.2f}x, {behind} of {len(rows)} behind")
        for row in ranked[: max(1, behind)]:
            print(f"  {lead(row, interface):8.2f}x {line(row)}")
    excess = [row["plan"] / row["floor"] for row in rows]
    print(f"  plan: geometric mean {statistics.geometric_mean(excess):.2f} times the floor")
    print(f"  {max(excess):8.2f}x {line(rows[excess.index(max(excess))])}", flush=True)


def main() -> None:
    operations = ["ctc", "margin", "cross-entropy", "linear-ctc", "linear-cross-entropy", "matmul", "quantize"]
    operations += ["align"] * bool(importlib.util.find_spec("torchaudio"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", help="the losshead executable")
    parser.add_argument("operations", nargs="*", default=operations, help=", ".join(operations))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--candle", help="the executable of losshead-candle's example `time`")
    parser.add_argument("--count", type=int, default=30, help="problems for each operation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="write every figure here")
    arguments = parser.parse_args()
    rows = []
    for operation in arguments.operations:
        random.seed(f"{arguments.seed} {operation}")
        torch.manual_seed(arguments.seed)
        problems = [draw(operation, arguments.device) for _ in range(arguments.count)]
        found = [measure(problem, arguments.command, arguments.candle, arguments.device) for problem in problems]
        report(operation, found)
        rows += found
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
