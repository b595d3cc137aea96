"""Layers and linear algebra: large inputs, backend switches, CUDA's layouts, and kernels without a meta kernel."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracle import agrees, rejects
from torch import distributions, nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_fake import DynamicOutputShapeException, FakeTensorMode

LAST = torch.channels_last


def last(*shape, **options):
    return torch.empty(shape, memory_format=LAST if len(shape) == 4 else torch.channels_last_3d, **options)


def with_gradients(func, *shapes):
    inputs = [
        (torch.rand(shape[::-1]).permute(*reversed(range(len(shape)))) + 0.5).requires_grad_() for shape in shapes
    ]
    output = func(*inputs)
    return output, torch.autograd.grad(output, inputs, torch.ones(output.shape))


@pytest.mark.parametrize("depth", [4, 2000])
def test_volume_convolution_changes_backend_with_size(depth):
    agrees(lambda: F.conv3d(last(1, 3, depth, 4, 4), torch.ones(2, 3, 2, 2, 2)))


def test_cached_convolution_follows_the_mkldnn_switch():
    def program():
        results = []
        for enabled in (True, False, True):
            with torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None):
                results.append(F.conv3d(last(2, 3, 4, 4, 4), torch.ones(2, 3, 2, 2, 2)))
        return results

    agrees(program)


def test_layers_add_no_guards_on_batch_or_image_size():
    env = ShapeEnv()
    with FakeTensorMode(shape_env=env) as mode:
        batch, side = mode.symint("batch", 3, min=2), mode.symint("side", 32, min=16)
        model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ConstantPad2d(1, 0.0))
        output = model.to(memory_format=LAST)(torch.empty(batch, 3, side, side))
    assert (str(output.shape[0]), str(output.shape[3]), output.stride(1)) == ("batch", "side + 2", 1)
    assert not env.guards


@pytest.mark.parametrize(
    ("dtype", "enabled", "is_last"),
    [(torch.float16, True, True), (torch.float64, True, False), (torch.float16, False, False)],
)
def test_only_cudnn_keeps_channels_last_on_cuda(mode, dtype, enabled, is_last):
    options = {"dtype": dtype, "device": "cuda"}
    with torch.backends.cudnn.flags(enabled=enabled):
        output = F.conv2d(last(2, 3, 8, 8, **options), torch.empty(4, 3, 3, 3, **options))
    assert output.is_contiguous(memory_format=LAST) == is_last


def test_cuda_keeps_statistics_in_float32(mode):
    x = torch.empty(2, 8, dtype=torch.bfloat16, device="cuda")
    assert torch.native_layer_norm(x, [8], None, None, 1e-5)[1].dtype is torch.float32
    running = torch.empty(8, device="cuda")
    saved = torch.native_batch_norm(x, None, None, running, running, False, 0.1, 1e-5)[1]
    assert (saved.shape, saved.dtype) == ((8,), torch.float32)


def test_cuda_pads_and_shuffles_into_contiguous_results(mode):
    x = last(2, 4, 5, 5, device="cuda")
    assert F.pad(x, (1, 1, 1, 1), "reflect").is_contiguous()
    assert F.pixel_shuffle(x, 1).is_contiguous()


def test_cusolver_returns_row_major_right_singular_vectors(mode):
    left, _, right = torch.linalg.svd(torch.empty(4, 3, device="cuda"), driver="gesvdj")
    assert (left.stride(), right.stride()) == ((1, 4), (3, 1))


def test_cufft_takes_half_precision_only_in_powers_of_two(mode):
    assert torch.fft.rfft(torch.empty(8, dtype=torch.half, device="cuda")).dtype is torch.complex32
    with pytest.raises(RuntimeError, match="powers of two"):
        torch.fft.rfft(torch.empty(6, dtype=torch.half, device="cuda"))


def test_cublas_has_no_integer_products(mode):
    matrix = torch.empty(2, 2, dtype=torch.int64, device="cuda")
    with pytest.raises(NotImplementedError, match="Long"):
        matrix @ matrix
    assert torch.mm(matrix.half(), matrix.half(), out_dtype=torch.float32).dtype is torch.float32


def test_huge_inputs_need_no_real_kernel():
    with FakeTensorMode(allow_fallback_kernels=False):
        matrix = torch.empty(2**20, 2**20)
        assert torch.geqrf(matrix)[1].shape == (2**20,)
        assert torch.histogram(matrix, 7)[1].shape == (8,)
        assert torch.linalg.lstsq(matrix, matrix[:, :3]).solution.shape == (2**20, 3)


def test_least_squares_residuals_follow_a_known_rank():
    agrees(
        lambda: [torch.linalg.lstsq(a, torch.ones(4, 3), driver="gelsd") for a in (torch.eye(4, 2), torch.ones(4, 2))]
    )
    with FakeTensorMode(), pytest.raises(DynamicOutputShapeException):
        torch.linalg.lstsq(torch.randn(4, 2), torch.ones(4, 3), driver="gelsd")


@pytest.mark.parametrize(
    "func",
    [
        lambda x: distributions.Dirichlet(x).rsample(),
        lambda x: distributions.Gamma(x, 1.0).rsample(),
        lambda x: x * distributions.Binomial(5, x / 2).sample(),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255),
        lambda x: torch.fake_quantize_per_channel_affine(x, torch.ones(3), torch.zeros(3).int(), 0, 0, 255),
        lambda x: torch._fake_quantize_learnable_per_tensor_affine(x, torch.ones(1), torch.zeros(1), 0, 255),
        lambda x: torch._masked_softmax(x, torch.zeros(3, 4, dtype=torch.bool), 1, 2),
        lambda x: torch._C._nn.thnn_conv2d(x[None, None], torch.ones(2, 1, 2, 2), [2, 2]),
    ],
)
def test_ops_without_a_meta_kernel(func):
    agrees(lambda: with_gradients(func, (3, 4)), allow_fallback_kernels=False)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_inference_fast_paths():
    @torch.no_grad()
    def program():
        x, padding = torch.randn(2, 5, 8), torch.zeros(2, 5, dtype=torch.bool)
        attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
        return attention(x, x, x), attention(x, x, x, need_weights=False), encoder(x, src_key_padding_mask=padding)

    agrees(program, allow_fallback_kernels=False)


def test_lstm_biases_get_gradients_of_their_own():
    def program():
        layer = nn.LSTM(4, 7)
        layer(torch.randn(3, 2, 4))[0].sum().backward()
        return [parameter.grad for parameter in layer.parameters()]

    agrees(program)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@given(st.lists(st.sampled_from([1, 3, 16, 33, 64, 256]), min_size=2, max_size=2), st.integers(1, 40), st.booleans())
def test_the_cpus_lstm_keeps_a_workspace_of_eagers_size(widths, steps, trains):
    features, width = widths

    @torch.set_grad_enabled(trains)
    def program():
        weights = [torch.zeros(4 * width, *rest) for rest in ((features,), (width,), (), ())]
        states, options = [torch.zeros(5, width)] * 2, (False, [], 2, width, 1, True, False, False, True)
        return torch.ops.aten.mkldnn_rnn_layer(torch.zeros(steps, 5, features), *weights, *states, *options)

    agrees(program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_bias_of_another_dtype_goes_where_the_backend_takes_it(dtype, batch, transposed, dims):
    def program():
        x, weight = torch.ones(batch, 2, *[5] * dims, dtype=dtype), torch.ones(2, 2, *[3] * dims, dtype=dtype)
        try:
            return torch.convolution(x, weight, torch.ones(2, dtype=torch.float64), [1], [0], [1], transposed, [0], 1)
        except RuntimeError:
            return "refused"

    agrees(program)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("infers", [False, True])
def test_packed_sequences(layer, infers):
    @torch.inference_mode(infers)
    def program():
        x = torch.randn(3, 6, 4, requires_grad=not infers)
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, 5, 2], batch_first=True, enforce_sorted=False)
        output, lengths = nn.utils.rnn.pad_packed_sequence(layer(4, 7)(packed)[0], batch_first=True, total_length=8)
        if not infers:
            output.sum().backward()
        return output, x.grad, lengths.tolist(), packed.batch_sizes.tolist()

    agrees(program)


def test_packing_keeps_known_values_and_checks_lengths():
    sequences = nn.utils.rnn
    agrees(
        lambda: sequences.pad_packed_sequence(sequences.pack_sequence([torch.arange(3), torch.arange(2)]))[0].tolist()
    )
    rejects(lambda: sequences.pack_padded_sequence(torch.randn(4, 2, 3), [2, 3]))


def test_ctc_loss_with_lengths_in_tensors():
    def loss(log_probs):
        return F.ctc_loss(log_probs, torch.ones(2, 2, dtype=torch.long), torch.full((2,), 6), torch.tensor([2, 1]))

    agrees(lambda: with_gradients(loss, (6, 2, 3)))


def test_ctc_loss_with_unknown_lengths(mode):
    log_probs, lengths = torch.randn(6, 2, 3, requires_grad=True), torch.empty(2, dtype=torch.long)
    F.ctc_loss(log_probs, torch.empty(2, 4, dtype=torch.long), lengths, lengths).backward()
    assert log_probs.grad.shape == (6, 2, 3)


@pytest.mark.parametrize("transposes", [False, True])
def test_a_right_hand_solution_is_conjugate_only_if_it_is_solved_in_place(transposes):
    def program():
        factors, pivots = torch.eye(3, dtype=torch.cfloat), torch.tensor([1, 2, 3], dtype=torch.int32)
        out = torch.empty(3, 3, dtype=torch.cfloat)
        return torch.linalg.lu_solve(factors, pivots, factors.clone(), left=False, out=out.mT if transposes else out)

    agrees(program)
