"""Threads, forks and ranks."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import losshead
import pytest
import torch
import torch.distributed as distributed
from batches import assert_near, ctc


def in_new_process(code):
    return subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, text=True, timeout=120
    ).strip()


def test_importing_touches_no_cuda():
    code = """
import ctypes, torch, losshead
try:
    status = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
except OSError:
    status = 3
print(torch.cuda.is_initialized(), status)
"""
    # 3 is CUDA_ERROR_NOT_INITIALIZED.
    assert in_new_process(code) == "False 3"


def test_work_takes_as_many_threads_as_torch_has():
    code = """
import os, torch
torch.set_num_threads(1)
import batches, losshead
batch, square = batches.ctc("cpu", frames=400, batch=32, classes=200), torch.ones(512, 512)
counts = [len(os.listdir("/proc/self/task"))]
for threads, work in (1, batch.loss), (1, lambda: losshead.matmul(square, square)), (3, int), (3, batch.loss):
    torch.set_num_threads(threads)
    work()
    counts.append(len(os.listdir("/proc/self/task")))
print(counts[2] - counts[0], counts[4] - counts[3])
"""
    assert in_new_process(code) == "0 2"


def test_bits_do_not_depend_on_the_threads():
    usual, results = torch.get_num_threads(), []
    batch, square = ctc("cpu", frames=400, batch=2, classes=900), torch.randn(600, 600)
    for threads in 1, 5, usual:
        torch.set_num_threads(threads)
        gradient = torch.autograd.grad(batch.loss(), batch.input)[0]
        results.append([gradient, losshead.matmul(square, square), losshead.matmul(square.half(), square.half())])
    assert all(map(torch.equal, results[0], results[1]))
    assert_near(results[1][0], batch.expected()[1])
    assert_near(results[1][1], square.double() @ square.double(), 1e-4)


def test_other_threads_run_during_a_loss():
    batch, started, ran_meanwhile = ctc("cpu", frames=4000, batch=8, width=1000), threading.Event(), []
    thread = threading.Thread(target=lambda: (started.wait(), ran_meanwhile.append(True)))
    arguments = batch.input.detach(), "mean", *batch.labels, 0, False, "logits"
    loss, interval = torch.empty(()), sys.getswitchinterval()
    # Now only a call that lets go of the GIL lets the thread run, and the native call is the only one made.
    sys.setswitchinterval(1000)
    try:
        thread.start()
        started.set()
        for _ in range(50):
            if not ran_meanwhile:
                losshead._native.ctc_loss(
                    (loss, None, None, False, None), losshead._preference.current(), None, arguments
                )
        assert ran_meanwhile
    finally:
        sys.setswitchinterval(interval)


class Losses(torch.utils.data.Dataset):
    def __init__(self, batch):
        self.batch = batch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.batch.loss().detach()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_give_the_parents_bits():
    losses = Losses(ctc("cpu", frames=400, batch=32, classes=200))
    expected = losses[0]
    loader = torch.utils.data.DataLoader(losses, None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert [loss.item() for loss in loader] == [expected.item()] * 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    code = """
import os, torch, losshead
torch.set_num_threads(2)
square = torch.tensor([[1.0] * 200] * 200)
torch.ones(1 << 20).exp()
if os.fork() == 0:
    print(losshead.matmul(square, square)[0, 0].item(), flush=True)
    os._exit(0)
os.wait()
"""
    assert in_new_process(code) == "200.0"


def train(wrap, samples):
    torch.manual_seed(1)
    batch, model = ctc("cpu", batch=4), torch.nn.Linear(7, 7)
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        logits = wrapped(batch.input.detach()[:, samples])
        losshead.ctc_loss(logits, *(it[samples] for it in batch.labels), input_kind="logits").backward()
        optimizer.step()
    return model.weight.detach()


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(train(torch.nn.parallel.DistributedDataParallel, slice(2 * rank, 2 * rank + 2)), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_ranks_train_as_one_process_does(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
    for rank in range(2):
        assert_near(torch.load(tmp_path / f"{rank}.pt"), train(lambda model: model, slice(None)))
