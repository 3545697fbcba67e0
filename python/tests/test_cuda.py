"""What only a GPU has: streams, graphs, the allocator and late errors."""

import gc

import losshead
import pytest
import torch
from batches import assert_matches, assert_near, ctc, each_loss, entropy, margin
from conftest import NEEDS_GPU
from torch.utils.checkpoint import checkpoint

pytestmark = NEEDS_GPU


def step(batch):
    loss = batch.loss()
    return loss.detach(), torch.autograd.grad(loss, batch.input)[0]


@pytest.mark.parametrize(("make", "lengths_on_host"), [(ctc, False), (ctc, True), (margin, False), (entropy, False)])
def test_work_joins_the_current_stream_and_the_host_does_not_wait(make, lengths_on_host):
    batch, stream = make("cuda"), torch.cuda.Stream()
    if lengths_on_host:
        batch.labels = batch.labels[0], *(it.tolist() for it in batch.labels[1:])
    late = batch.with_input(torch.zeros_like(batch.input))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Loading a kernel and pinning memory may wait, so each is done first.
        torch.cuda._sleep(10**8)
        step(late), step(late)
        stream.synchronize()
        torch.cuda._sleep(10**9)
        late.input.detach().copy_(batch.input)
        found = step(late)
        assert not stream.query()
    stream.synchronize()
    for value, expected in zip(found, batch.expected(), strict=True):
        assert_near(value, expected)


@each_loss
def test_a_graph_replays_on_new_values(make):
    batch, graph = make("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(batch)
    fresh = make("cuda")
    for old, new in zip((batch.input.detach(), *batch.labels), (fresh.input, *fresh.labels), strict=True):
        old.copy_(new)
    graph.replay()
    for value, expected in zip(found, fresh.expected(), strict=True):
        assert_near(value, expected)


def test_a_graph_holds_an_fp8_layer():
    input, graph = torch.randn(16, 64, device="cuda"), torch.cuda.CUDAGraph()
    weight, scale = losshead.quantize(torch.randn(37, 64, device="cuda"))

    def layer():
        elements, scales = losshead.quantize(input, scaling="row")
        return losshead.matmul(elements, weight.T, scale_a=scales, scale_b=scale)

    layer()
    with torch.cuda.graph(graph):
        found = layer()
    input.normal_()
    graph.replay()
    assert torch.equal(found, layer())


@each_loss
def test_compiled_graphs(make):
    torch.compiler.reset()
    ours = make("cuda").ours
    compiled = torch.compile(lambda *arguments: ours(*arguments) + 0, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        batch = make("cuda")
        assert_matches(batch, compiled(batch.input, *batch.labels))


@pytest.mark.parametrize("form", [torch.Tensor.tolist, torch.Tensor.cpu])
def test_compiled_graphs_take_lengths_on_the_host(form):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *arguments: losshead.ctc_loss(*arguments) + 0, fullgraph=True, mode="reduce-overhead"
    )
    for _ in range(5):
        batch = ctc("cuda")
        assert_matches(batch, compiled(batch.input, batch.labels[0], *map(form, batch.labels[1:])))


def test_workspace_is_torchs_and_forward_needs_less():
    batch = ctc("cuda", frames=800, batch=32, classes=32, width=200)

    def peak(work):
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        assert torch.cuda.memory_allocated() == before
        return torch.cuda.max_memory_allocated() - before

    assert batch.input.nbytes < peak(torch.no_grad()(batch.loss)) < peak(lambda: step(batch)) - batch.input.nbytes


def test_running_out_of_memory_is_torchs_error_and_later_calls_work():
    frames = 1 << 23
    huge = torch.zeros(1, 1, 1, device="cuda").expand(frames, 64, 1000)
    with pytest.raises(torch.OutOfMemoryError):
        losshead.ctc_loss(huge, torch.ones(64, 1000, dtype=torch.int64), [frames] * 64, [1000] * 64)
    batch = ctc("cuda")
    assert_matches(batch, batch.loss())


@each_loss
@pytest.mark.parametrize("is_checked", [False, True])
def test_a_bad_label_is_raised_once_and_never_in_backward_or_capture(make, is_checked):
    good, bad, graph = make("cuda"), make("cuda"), torch.cuda.CUDAGraph()
    bad.labels[0][1].view(-1)[0] = 99
    loss = checkpoint(lambda it: bad.loss(it, reduction="none").sum(), bad.input, use_reentrant=False)
    torch.cuda.synchronize()
    loss.backward(retain_graph=True)
    assert loss.isnan() and not bad.input.grad.select(-2, 1).any()
    with torch.cuda.graph(graph):
        good.loss()
        losshead.check()
    with pytest.raises(losshead.InputError, match="in an earlier call, .* sample 1 has label 99"):
        losshead.check() if is_checked else good.loss()
    loss.backward()
    losshead.check()
    assert_near(good.loss(), good.expected()[0])


def test_tensors_on_the_wrong_device():
    speech, row = ctc("cuda"), margin("cuda")
    on_host = speech.with_input(speech.input.cpu().pin_memory())
    assert_matches(on_host, on_host.loss())
    with pytest.raises(losshead.InputError, match="`targets`: got memory on cpu, expected memory on cuda:0"):
        losshead.multilabel_margin_loss(row.input, row.labels[0].cpu())


def test_cudnn_can_be_pinned():
    batch = ctc("cuda")
    with losshead.prefer(ctc_backend="cudnn", reduced_precision=True):
        with pytest.raises(losshead.InputError, match="host memory, for cuDNN"):
            batch.loss()
        batch.labels = tuple(it.cpu() for it in batch.labels)
        assert_matches(batch, batch.loss(), 1e-3)


def test_float32_products_follow_torchs_precision():
    a, identity = torch.full((256, 256), 1 + 2**-12, device="cuda"), torch.eye(256, device="cuda")
    assert torch.equal(losshead.matmul(a, identity), a)
    torch.set_float32_matmul_precision("high")
    try:
        assert losshead.matmul(a, identity).unique().tolist() == [1]
    finally:
        torch.set_float32_matmul_precision("highest")
