"""Layers on fake CUDA call CUDA's kernels, and give the shapes that real CPU tensors do."""

import pytest
import torch
import torch.nn.functional as F
from cuda_recording import logged
from torch import nn
from torch.utils._pytree import tree_leaves

from torch_fake import FakeTensorMode


def layer(make, *shape, dtype=torch.float32):
    def program(device):
        module = make().to(device, dtype)
        return module(torch.randn(shape, dtype=dtype, device=device, requires_grad=True)), list(module.parameters())

    return program


def function(compute, *shape, dtype=torch.float32):
    def program(device):
        input = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        return compute(input), [input]

    return program


def packed(device):
    module = nn.LSTM(4, 6, bidirectional=True).to(device)
    sequences = nn.utils.rnn.pack_padded_sequence(torch.randn(5, 3, 4, device=device), [5, 4, 1])
    return nn.utils.rnn.pad_packed_sequence(module(sequences)[0])[0], list(module.parameters())


def ctc(log_probs):
    return F.ctc_loss(log_probs, torch.ones(5, dtype=torch.int32), [7, 7], [2, 3])


def sample(input):
    return F.grid_sample(input, input.new_zeros(2, 5, 6, 2), align_corners=True)


CASES = {
    "dropout": (function(F.dropout, 3, 4), "native_dropout", "native_dropout_backward"),
    "batch norm": (layer(lambda: nn.BatchNorm2d(3), 2, 3, 4, 4), "cudnn_batch_norm", "cudnn_batch_norm_backward"),
    "eval norm": (layer(lambda: nn.BatchNorm1d(3).eval(), 2, 3, 4), "cudnn_batch_norm", "native_batch_norm_backward"),
    "flat norm": (layer(lambda: nn.BatchNorm1d(3), 2, 3), "native_batch_norm", "native_batch_norm_backward"),
    "bf16 norm": (layer(lambda: nn.BatchNorm1d(3), 2, 3, 4, dtype=torch.bfloat16), "native_batch_norm", None),
    "instance norm": (layer(lambda: nn.InstanceNorm1d(3, affine=True), 2, 3, 4), "cudnn_batch_norm", None),
    "rms norm": (layer(lambda: nn.RMSNorm(4), 2, 3, 4), "_fused_rms_norm", "_fused_rms_norm_backward"),
    "mish": (function(F.mish, 4), "mish", "mish_backward"),
    "lstm": (layer(lambda: nn.LSTM(4, 6, 2, batch_first=True), 2, 5, 4), "_cudnn_rnn", "_cudnn_rnn_backward"),
    "projected": (layer(lambda: nn.LSTM(4, 6, 2, proj_size=3, bidirectional=True), 5, 2, 4), "_cudnn_rnn", None),
    "gru": (layer(lambda: nn.GRU(4, 6, bias=False), 5, 4), "_cudnn_rnn", "_cudnn_rnn_backward"),
    "rnn": (layer(lambda: nn.RNN(4, 6, 3, dropout=0.1), 5, 2, 4), "_cudnn_rnn", "_cudnn_rnn_backward"),
    "packed": (packed, "_cudnn_rnn", "_cudnn_rnn_backward"),
    "lstm cell": (layer(lambda: nn.LSTMCell(4, 6), 2, 4), "_thnn_fused_lstm_cell", None),
    "gru cell": (layer(lambda: nn.GRUCell(4, 6), 2, 4), "_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward"),
    "ctc": (function(ctc, 7, 2, 4), "_cudnn_ctc_loss", None),
    "grid sample": (function(sample, 2, 3, 4, 4), "cudnn_grid_sampler", "cudnn_grid_sampler_backward"),
}  # fmt: skip


def train(program, device):
    result, leaves = program(device)
    outputs = tree_leaves(result)
    sum(output.sum() for output in outputs).backward()
    return [(t.shape, t.dtype, t.device.type == device) for t in outputs + [leaf.grad for leaf in leaves]]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("name", CASES)
def test_route(name):
    program, forward, backward = CASES[name]
    expected = train(program, "cpu")
    with FakeTensorMode() as mode:
        with logged(mode) as log:
            assert train(program, "cuda") == expected
        assert forward in log.ops and (backward is None or backward in log.ops)
        with logged(mode) as log, torch.inference_mode():
            program("cuda")
        assert forward in log.ops


@pytest.mark.parametrize("name", ["dropout", "batch norm", "rms norm", "gru", "lstm cell"])
def test_cpu_keeps_its_own_route(mode, name):
    program, forward, _ = CASES[name]
    torch.empty(1, device="cuda")
    with logged(mode) as log:
        train(program, "cpu")
    assert forward not in log.ops


@pytest.mark.parametrize("name", ["batch norm", "lstm", "grid sample"])
def test_cudnn_can_be_turned_off(mode, name):
    with logged(mode) as log, torch.backends.cudnn.flags(enabled=False):
        train(CASES[name][0], "cuda")
    assert not any("cudnn" in op for op in log.ops)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ctc_lengths_may_be_anywhere(mode, dtype, where):
    log_probs = torch.randn(7, 2, 4, device="cuda", requires_grad=True)
    lengths, target_lengths = torch.full((2,), 7, dtype=dtype, device=where), torch.ones(2, dtype=dtype, device=where)
    loss = F.ctc_loss(log_probs, torch.ones(2, 1, dtype=dtype, device=where), lengths, target_lengths)
    loss.backward()
    assert (loss.shape, loss.device, log_probs.grad.shape) == ((), log_probs.device, (7, 2, 4))


def test_half_softmax_makes_no_float_copy(mode):
    half = torch.empty(2, 3, dtype=torch.half, device="cuda")
    with logged(mode) as log:
        assert half.softmax(1, torch.float32).dtype == half.log_softmax(1, torch.float32).dtype == torch.float32
    assert log.ops == ["_softmax", "_log_softmax"]


@pytest.mark.parametrize(("gpu", "has_float8"), [("a100", False), ("h100", True)])
def test_float8_products_need_a_recent_gpu(gpu, has_float8):
    with FakeTensorMode(gpu=gpu):
        x, scale = torch.empty(32, 32, dtype=torch.float8_e4m3fn, device="cuda"), torch.ones((), device="cuda")
        if has_float8:
            assert torch._scaled_mm(x, x.t(), scale, scale, out_dtype=torch.bfloat16).shape == (32, 32)
        else:
            with pytest.raises(RuntimeError, match="compute capability"):
                torch._scaled_mm(x, x.t(), scale, scale, out_dtype=torch.bfloat16)


def test_one_hot_keeps_known_values(mode):
    assert F.one_hot(torch.tensor([2, 0], device="cuda")).tolist() == [[0, 0, 1], [1, 0, 0]]


def test_batch_norm_checks_channels(mode):
    with pytest.raises(RuntimeError, match="running_mean should contain 4 elements not 3"):
        nn.BatchNorm2d(3).cuda()(torch.empty(2, 4, 5, 5, device="cuda"))


def test_recurrent_weights_share_one_buffer(mode):
    module = nn.LSTM(4, 6, 2).cuda()
    assert len({weight.untyped_storage().data_ptr() for weight in module.parameters()}) == 1
    assert module.weight_ih_l0.untyped_storage().nbytes() == sum(weight.nbytes for weight in module.parameters())
    assert len({weight.data_ptr() for weight in module.parameters()}) == 8
    module.weight_hh_l0.data = module.weight_hh_l0.clone()
    with pytest.warns(UserWarning, match="flatten_parameters"):
        module(torch.empty(5, 2, 4, device="cuda"))


def test_recurrent_backward_needs_training_mode(mode):
    output = nn.GRU(4, 6).cuda().eval()(torch.empty(5, 2, 4, device="cuda"))[0]
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        output.sum().backward()
