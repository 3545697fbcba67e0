"""Times `losshead ctc` and `losshead align` on one recording, beside a script that does their job with PyTorch."""

import functools
import importlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from eager import torch_ctc
from problems import Problem

# Each class is an ideograph of this block.
LETTERS = range(0x20000, 0x2A6E0)


def microseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e6


@functools.cache
def start_up(device: str) -> float:
    """What the script takes before its first line of work."""
    code = f"import torch; torch.zeros(1, device={device!r})"
    return microseconds(lambda: subprocess.run([sys.executable, "-c", code], check=True))


def time_command(problem: Problem, command: str, device: str) -> dict[str, float]:
    """Wall times from files to files, for one sample, and with f32 for bf16. The script's includes its start-up."""
    if problem.operation not in ("ctc", "align"):
        return {}
    frames, _, classes, labels = problem.sizes
    classes = min(classes, len(LETTERS))
    target = torch.randint(1, classes, (1, labels))
    with tempfile.TemporaryDirectory() as name:
        emissions, vocabulary, transcript, gradient = (
            Path(name, it) for it in ("emissions.npy", "vocab.json", "transcript.txt", "gradient.npy")
        )
        values = problem.normal(frames, classes, scale=problem.spread)
        np.save(emissions, (values.float() if problem.dtype == "bf16" else values).numpy())
        vocabulary.write_text(json.dumps({"<pad>": 0} | {chr(LETTERS[it]): it for it in range(1, classes)}))
        transcript.write_text("".join(chr(LETTERS[it]) for it in target[0].tolist()), encoding="utf-8")

        def script() -> None:
            input = torch.from_numpy(np.load(emissions)).to(device)
            if problem.operation == "align":
                theirs = importlib.import_module("torchaudio.functional").forced_align
                theirs(input[None].float().log_softmax(2), target.to(device))[0].tolist()
            else:
                loss = torch_ctc(input.requires_grad_()[:, None], target.to(device), [frames], [labels])
                np.save(gradient, torch.autograd.grad(loss, input)[0].numpy(force=True))

        output = [f"--gradient={gradient}"] if problem.operation == "ctc" else []
        line = [command, problem.operation, *map(str, (emissions, vocabulary, transcript)), "--device", device, *output]
        ours = microseconds(lambda: subprocess.run(line, check=True, capture_output=True))
        return {"command": ours, "script": start_up(device) + microseconds(script), "start-up": start_up(device)}
