"""bitsandbytes. The oracle is the Python of its own CUDA backend, run on fakes with its native calls left out."""

import importlib
import inspect
from unittest import mock

import pytest
import torch

import torch_fake
from torch_fake import FakeTensorMode
from torch_fake._torch.custom_ops import run_cuda_kernel
from torch_fake.engine.diagnostics.errors import UnsupportedOperatorException

bnb = pytest.importorskip("bitsandbytes")
ops = torch.ops.bitsandbytes
ROWS, WIDTH, DEPTH, OUTLIERS = 2048, 3072, 1024, 24
PRODUCT = 2 * ROWS * WIDTH * DEPTH


def gpu(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def four_bit(rows, nested=False):
    blocks, rest = WIDTH * DEPTH // 64, (None, gpu(WIDTH * DEPTH // 64, dtype=torch.uint8), gpu(256), gpu())
    packed, scales = gpu(WIDTH * DEPTH // 2, 1, dtype=torch.uint8), gpu(blocks // 256 if nested else blocks)
    return gpu(rows, DEPTH, dtype=torch.bfloat16), packed, [WIDTH, DEPTH], scales, 64, "nf4", *rest[: 4 * nested]


def int8():
    return gpu(ROWS, DEPTH, dtype=torch.int8), gpu(WIDTH, DEPTH, dtype=torch.int8), gpu(ROWS), gpu(WIDTH)


def mixed(dtype, outliers):
    return gpu(ROWS, DEPTH, dtype=dtype), *int8(), gpu(outliers, dtype=torch.int64)


CALLS = {
    "4-bit": (ops.gemm_4bit, lambda: four_bit(ROWS)),
    "4-bit, nested": (ops.gemm_4bit, lambda: four_bit(ROWS, nested=True)),
    "4-bit, fused": (ops.gemm_4bit, lambda: four_bit(2)),
    "4-bit, by the card": (ops.gemm_4bit, lambda: four_bit(20)),
    "quantize": (ops.quantize_4bit, lambda: (gpu(DEPTH, WIDTH).t(), 64, "nf4", torch.uint8)),
    "rows": (ops.int8_vectorwise_quant, lambda: (gpu(ROWS, DEPTH, dtype=torch.half),)),
    "scaling": (ops.int8_mm_dequant, lambda: (gpu(ROWS, WIDTH, dtype=torch.int32), *int8()[2:], torch.bfloat16)),
    "outliers": (ops.int8_mixed_scaled_mm, lambda: mixed(torch.half, OUTLIERS)),
    "all outliers": (ops.int8_mixed_scaled_mm, lambda: mixed(torch.bfloat16, DEPTH)),
    "no outliers": (ops.int8_mixed_scaled_mm, lambda: mixed(torch.half, 0)),
}


def outputs_and_peak(card, call, arguments):
    with FakeTensorMode(gpu=card):
        backend = importlib.import_module("bitsandbytes.backends.cuda.ops")
        gpu(8, 8) @ gpu(8, 8)  # cuBLAS's workspace
        with mock.patch.object(backend, "lib"), mock.patch.object(backend, "_get_raw_stream"):
            result = call(arguments())
        results = result if isinstance(result, tuple) else (result,)
        return [each is not None and (each.shape, each.dtype) for each in results], torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("card", ["h100", "rtx4090"])
@pytest.mark.parametrize("name", CALLS)
def test_memory_is_that_of_its_cuda_backend(name, card):
    op, arguments = CALLS[name]
    outputs, peak = outputs_and_peak(card, lambda args: op.default(*args), arguments)
    true_outputs, true_peak = outputs_and_peak(card, lambda args: run_cuda_kernel(op.default, args, {}), arguments)
    assert outputs == true_outputs and peak == pytest.approx(true_peak, rel=0.01)


@pytest.mark.parametrize(
    ("make", "products_in_backward"),
    [
        (lambda: bnb.nn.LinearNF4(DEPTH, WIDTH, compute_dtype=torch.half), 1),
        (lambda: bnb.nn.LinearFP4(DEPTH, WIDTH, compute_dtype=torch.half), 1),
        (lambda: bnb.nn.Linear8bitLt(DEPTH, WIDTH, has_fp16_weights=False), 1),
        (lambda: bnb.nn.Linear8bitLt(DEPTH, WIDTH, has_fp16_weights=False, threshold=6.0), 1),
        (lambda: bnb.nn.Linear8bitLt(DEPTH, WIDTH), 2),
    ],
)
def test_layers_do_the_work_of_a_product(make, products_in_backward):
    source, first = inspect.getsourcelines(bnb.functional.int8_vectorwise_quant)
    with FakeTensorMode(gpu="a100") as mode:
        mode.assume(f"bitsandbytes/functional.py:{first + len(source) - 1}", OUTLIERS)
        layer, rows = make().half().cuda(), gpu(ROWS, DEPTH, dtype=torch.half).requires_grad_()
        with torch_fake.profile(mode) as profile:
            layer(rows).sum().backward()
    report = profile.report()
    assert (report.total.forward_flops, report.total.backward_flops) == (PRODUCT, products_in_backward * PRODUCT)
    assert not any("No cost" in note for note in report.notes)


@pytest.mark.parametrize(
    ("name", "bytes_per_weight", "managed"),
    [("AdamW8bit", 2, ""), ("Lion8bit", 1, ""), ("LAMB", 8, ""), ("PagedAdamW8bit", 0, "6.00 MiB"),
     ("PagedAdamW32bit", 0, "24.00 MiB")],
)  # fmt: skip
def test_optimizer_state(name, bytes_per_weight, managed):
    with FakeTensorMode(gpu="a100") as mode:
        weight = torch.ones(WIDTH, DEPTH, device="cuda", requires_grad=True)
        weight.grad = torch.ones_like(weight)
        optimizer, before = getattr(bnb.optim, name)([weight], lr=0.1), torch.cuda.memory_allocated()
        optimizer.step()
        optimizer.step()
        held = torch.cuda.memory_allocated() - before
    assert held / weight.numel() == pytest.approx(bytes_per_weight, abs=0.05) and weight.constant is None
    said = [note.text for note in mode.notes if "managed memory" in note.text]
    assert len(said) == bool(managed) and all(managed in text for text in said)


def test_its_global_tables_keep_no_fakes():
    with FakeTensorMode(gpu="a100"):
        bnb.functional.quantize_blockwise(gpu(4096))
        bnb.functional.GlobalPageManager.get_instance().paged_tensors.append(bnb.functional.get_paged(8))
    assert not bnb.functional.GlobalPageManager.get_instance().paged_tensors
    real = torch.linspace(-1, 1, 4096)
    assert torch.allclose(
        bnb.functional.dequantize_blockwise(*bnb.functional.quantize_blockwise(real)), real, atol=0.02
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_other_native_calls_are_refused():
    with FakeTensorMode(gpu="a100"), pytest.raises(UnsupportedOperatorException, match="bitsandbytes function"):
        bnb.functional.igemm(gpu(64, 64, dtype=torch.int8), gpu(64, 64, dtype=torch.int8))
