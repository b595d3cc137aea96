import importlib
import os
import subprocess
import sys

import pytest
import torch

import torch_fake
from torch_fake import FakeTensorMode, register_kernel


def scan(x, state, steps=2):
    return "real"


def test_description_runs_in_a_mode_and_the_function_outside():
    register_kernel(
        scan,
        lambda x, state, steps=2: (torch.zeros_like(x), x),
        writes=["state"],
        flops=lambda call: call["steps"] * call["x"].numel,
        scratch=2**30,
    )
    with FakeTensorMode() as mode, torch_fake.profile(mode) as profile:
        x, state = torch.ones(100, device="cuda"), torch.ones(4, device="cuda")
        out, same = scan(x, state)
        scan(x, steps=5, state=[state, None])
        assert same is x and x.sum().item() == 100 and torch.cuda.max_memory_allocated() > 2**30
        for unknown in (out, state):
            with pytest.raises(torch_fake.DataDependentOutputException):
                unknown.tolist()
    assert profile.report().total.forward_flops == 700 and scan(1, 2) == "real"


def test_module_that_is_not_installed_is_supplied():
    register_kernel("absent_package.ops.clear", writes=[0], bytes=lambda call: call["arg0"].nbytes)
    assert importlib.util.find_spec("absent_package") is None
    with FakeTensorMode() as mode:
        clear = importlib.import_module("absent_package.ops").clear
        assert clear(torch.ones(4, device="cuda"), object()) is None
        assert "absent_package.ops is installed" in next(iter(mode.notes)).text
    with pytest.raises(RuntimeError, match="not installed"):
        clear(torch.ones(4))


def test_extension_is_not_built_and_a_missing_backward_pass_is_named():
    from torch.utils import cpp_extension

    register_kernel("built_here.forward", lambda x: torch.empty_like(x), flops=1)
    with FakeTensorMode() as mode:
        cpp_extension.load("built_here", ["absent.cu"]).forward(torch.ones(4, device="cuda", requires_grad=True))
    assert any("no backward pass" in note.text for note in mode.notes)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("no_module", {}, "module.function"),
        (lambda: None, {}, "module.function"),
        (torch.ops.aten.mm, {}, "register_rule"),
        ("a.b", {"flop": 1}, "flop is not a cost"),
        ("a.b", {"flops": -1}, "at least 0"),
    ],
)
def test_mistakes(target, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_kernel(target, **options)


def test_file_of_descriptions_serves_the_command(tmp_path):
    (tmp_path / "mine.py").write_text("import torch_fake\ntorch_fake.register_kernel('fused.step', scratch=2**40)")
    (tmp_path / "train.py").write_text("import torch, fused\nfused.step(torch.ones(4, device='cuda'))")
    command = [sys.executable, "-m", "torch_fake", "run", "--scratch", tmp_path / "scratch", "train.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"TORCH_FAKE_KERNELS": "mine.py"}, capture_output=True
    )
    assert done.returncode == 3, done.stderr
