import losshead
import pytest
import torch
import torch.nn.functional as F
from batches import assert_near

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 8), (8, 6)),
        ((8,), (8, 6)),
        ((8,), (2, 8, 6)),
        ((2, 5, 8), (8, 6)),
        ((1, 5, 8), (2, 8, 6)),
        ((2, 3, 5, 8), (8, 6)),
        ((2, 1, 5, 8), (3, 8, 6)),
        ((0, 5, 8), (8, 6)),
        ((5, 0), (0, 6)),
    ],
)
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 8e-3)])
def test_every_term_counts_and_batches_broadcast(device, a, b, dtype, bound):
    a, b, c, bias = (torch.randn(shape, device=device).to(dtype) for shape in (a, b, (6,), (6,)))
    assert_near(losshead.matmul(a, b), a.double() @ b.double(), bound)
    sums = 0.5 * a.double() @ b.double() - 2 * c.double() + bias.double()
    for activation, expected in ("relu", sums.relu()), ("gelu_tanh", F.gelu(sums, approximate="tanh")):
        found = losshead.matmul(a, b.mT.contiguous().mT, c=c, bias=bias, alpha=0.5, beta=-2, activation=activation)
        assert found.dtype == dtype
        assert_near(found, expected, bound)


def test_each_batch_may_have_its_own_bias(device):
    a, b, bias = (torch.randn(shape, device=device) for shape in ((2, 3, 5, 8), (8, 6), (3, 6)))
    assert_near(losshead.matmul(a, b, bias=bias), a.double() @ b.double() + bias[:, None])


@pytest.mark.parametrize("scaling", ["tensor", "row"])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_an_fp8_layer_multiplies_what_quantize_gave(device, scaling, dtype, batch):
    input, weight = torch.randn(*batch, 20, 64, device=device).bfloat16(), torch.randn(37, 64, device=device)
    (a, scale_a), (w, scale_w) = (
        losshead.quantize(input, dtype, scaling=scaling),
        losshead.quantize(weight, scaling=scaling),
    )
    exact = a.double() * scale_a, w.double() * scale_w
    assert_near(exact[0], input, torch.finfo(dtype).eps / 2)
    found = losshead.matmul(a, w.T, scale_a=scale_a, scale_b=scale_w.t())
    assert found.dtype == torch.bfloat16
    assert_near(found, exact[0] @ exact[1].T, 2e-2)


@pytest.mark.parametrize(
    ("of_a", "of_b"), [((256, 2), (2, 1)), ((2, 2), (2, 128)), ((256,), (128,)), ((3, 1, 1), (1,))]
)
def test_the_shape_of_the_scales_tells_their_kind(device, of_a, of_b):
    a, b = (torch.randint(-2, 3, shape, device=device).to(E4M3) for shape in ((3, 256, 256), (128, 256)))
    scale_a, scale_b = (2.0 ** torch.randint(-2, 2, shape, device=device) for shape in (of_a, of_b))

    def spread(scales, factor):
        for axis in -2, -1:
            scales = scales.repeat_interleave(factor.shape[axis] // scales.shape[axis], axis)
        return factor.double() * scales

    expected = spread(scale_a if len(of_a) > 1 else scale_a[:, None], a) @ spread(torch.atleast_2d(scale_b), b.T)
    assert_near(losshead.matmul(a, b.T, scale_a=scale_a, scale_b=scale_b, out_dtype=torch.float32), expected)


def test_an_fp8_result_is_scaled_and_measured(device):
    ones, amax = torch.ones(32, 32, device=device).to(E4M3), torch.zeros(1, device=device)
    two, three, quarter = torch.tensor([2, 3, 0.25], device=device)
    found = losshead.matmul(ones, ones.T, scale_a=two, scale_b=three, scale_out=quarter, out_dtype=E4M3, amax=amax)
    assert found.dtype == E4M3 and found.float().unique().tolist() == [48] and amax.item() == 192


def test_autocast_picks_the_type(device):
    a, b, bias = (torch.randn(shape, device=device) for shape in ((5, 8), (8, 6), (6,)))
    with torch.autocast(device, torch.bfloat16):
        found = losshead.matmul(a, b, bias=bias)
    assert found.dtype == torch.bfloat16
    assert_near(found, a.bfloat16().double() @ b.bfloat16().double() + bias, 8e-3)


def test_products_compile_and_pass_opcheck(device):
    def layer(input, weight):
        (a, scale_a), (w, scale_w) = losshead.quantize(input, scaling="row"), losshead.quantize(weight)
        return losshead.matmul(a, w.T, scale_a=scale_a, scale_b=scale_w, activation="relu")

    input, weight = torch.randn(2, 2, 16, 32, device=device), torch.randn(16, 32, device=device)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(input, weight), layer(input, weight))
    torch.library.opcheck(torch.ops.losshead.quantize, (weight.T, E4M3, "row"))
    arguments = input[0], weight.T, None, torch.float32, True, weight[:, 0], None, None, None, 1.0, 1.0, "relu"
    torch.library.opcheck(torch.ops.losshead.matmul, arguments)


def test_wrong_arguments_are_named(device):
    square = torch.ones(2, 2, device=device)
    weight = torch.nn.Parameter(square.clone())
    for call, words in [
        (lambda: losshead.matmul(square, weight), "`b`: got a tensor that requires a gradient"),
        (lambda: losshead.quantize(weight), "`input`: got a tensor that requires a gradient"),
        (lambda: losshead.matmul(square, square[:1]), r"`b`: got shape \[1, 2\]"),
        (lambda: losshead.matmul(square, square[0]), r"got shapes \[2, 2\] and \[2\]"),
        (lambda: losshead.matmul(square.expand(2, 2, 2), square.expand(3, 2, 2)), "shapes that broadcast"),
        (lambda: losshead.matmul(square, square.double()), "`b`: got type f64"),
        (lambda: losshead.matmul(square, square, alpha="x"), "`alpha`: got 'x', expected type float"),
        (lambda: losshead.matmul(square, square, scale_b=square[:, :1]), r"`scale_b`: got shape \[2, 1\], .* \[1, 2\]"),
        (lambda: losshead.matmul(square, square, scale_a=square[0]), "`scale_a`: got a scale for f32"),
        (lambda: losshead.matmul(square, square, bias=1.0), "`bias`: got float"),
        (lambda: losshead.matmul(square, square, amax=square), r"`amax`: got shape \[2, 2\]"),
        (lambda: losshead.matmul(square, square, activation="gelu"), 'expected "relu" or "gelu_tanh"'),
        (lambda: losshead.quantize(square, scaling="column"), '`scaling`: got "column"'),
    ]:
        with pytest.raises(losshead.InputError, match=words):
            call()
    with torch.no_grad():
        assert losshead.matmul(square, weight).tolist() == [[2, 2], [2, 2]]
