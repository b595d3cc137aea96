import copy
import inspect
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from torch_fake import FakeTensorMode, is_fake, unset_fake_temporarily
from torch_fake._torch import dispatcher, structured
from torch_fake.engine import copying, dispatch
from torch_fake.engine.cache import table
from torch_fake.patching import activation, interrupts, registry, ways


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_four_threads_share_a_mode_and_its_tensors(eager_switching, monkeypatch, device):
    monkeypatch.setattr(table, "MAX_ENTRIES", 64)  # so that entries are dropped under the other threads' feet
    mode = FakeTensorMode()
    with mode:
        weight, ramp = torch.randn(4, 4, device=device, requires_grad=True), torch.arange(200, device=device) * 2

    def work(start):
        for rows in range(start, start + 40):
            with mode:
                output = (torch.randn(rows, 4, device=device) @ weight).softmax(-1)
                (gradient,) = torch.autograd.grad(output.sum(), weight)
                assert (output.shape, gradient.shape, output.device) == ((rows, 4), (4, 4), torch.device(device))
                assert ramp[:rows].sum().item() == rows * (rows - 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, (1, 21, 41, 61)))


def real_torch_facts():
    x = torch.tensor([1.0, 2.0]) * torch.ones(2)
    x = torch.tensor([x[0], x[1]])  # fails for good once Tensor has had a __getitem__ written in Python
    switches = torch._C._is_torch_function_enabled(), (x.requires_grad_() * 2).requires_grad
    switches += torch._C._len_torch_dispatch_stack(), type(copy.deepcopy(x))
    return switches, type(x), x.tolist(), x.device, torch.cuda.is_available(), torch.ones(1, device="meta").is_meta


def patchable_state():
    owners = (torch, torch.cuda, torch._C, torch.Tensor, torch.random, nn.Parameter, nn.init)
    return [{name: id(value) for name, value in vars(owner).items()} for owner in owners], list(sys.meta_path)


def test_a_thread_outside_the_mode_sees_real_torch():
    expected, seen = real_torch_facts(), []
    with FakeTensorMode():
        torch.ones(2, device="cuda")
        thread = threading.Thread(target=lambda: seen.append(real_torch_facts()))
        thread.start()
        thread.join()
    assert seen == [expected]


def train_once(rows):
    with FakeTensorMode():
        model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).cuda()
        with torch.autocast("cuda"):
            output = model(torch.randn(rows, 4, device="cuda"))
        output.sum().backward()
        assert torch.arange(rows).sum().item() == rows * (rows - 1) // 2
        return is_fake(output)


def test_leaving_a_mode_puts_everything_back():
    train_once(2)
    before = patchable_state()
    train_once(3)
    assert patchable_state() == before


def torch_is_whole(expected):
    # torch's own context managers can be interrupted between two of their lines.
    torch.set_grad_enabled(True)
    torch.set_autocast_enabled("cuda", False)
    return (real_torch_facts(), patchable_state()) == expected


def interrupt_at_random_moments():
    train_once(2)
    expected, moments = (real_torch_facts(), patchable_state()), random.Random(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(300):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-4, 2e-2))
            for rows in range(2, 2000):
                train_once(rows)
        assert torch_is_whole(expected)
    assert train_once(2)


def every_way_of_switching():
    """A program that takes each path on which the engine changes the thread's state."""
    layer, batch = nn.Linear(4, 4), torch.ones(3, 4)

    @torch.library.custom_op("interrupted::bare", mutates_args=())
    def bare(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    @torch.library.custom_op("interrupted::with_fake_kernel", mutates_args=())
    def with_fake_kernel(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    with_fake_kernel.register_fake(torch.empty_like)

    def program():
        mode = FakeTensorMode()
        x, model = mode.from_tensor(batch), mode.from_module(layer)
        with mode:
            with torch._C._InferenceMode(True):
                model(x)
            bare(x), with_fake_kernel(x), x.repeat(2, 1), torch.ones(2)[torch.tensor([1])].tolist()
            with unset_fake_temporarily():
                torch.ones(1)
            model.cuda()(x.cuda()).sum().backward()

    return program


def watching(program, on_point):
    """Python delivers a signal as a function starts, and as a C function returns."""
    files = {
        module.__file__
        for module in (activation, interrupts, copying, dispatch, dispatcher, registry, ways, structured)
    }

    def profile(frame, event, argument):
        code = frame.f_code
        is_ours = code.co_filename in files and not code.co_flags & inspect.CO_GENERATOR
        if is_ours and event in ("call", "c_return"):
            callers = [
                each.f_code for each in (frame.f_back, frame.f_back.f_back) if code.co_filename == interrupts.__file__
            ]
            on_point((code, frame.f_lasti, *callers))

    sys.setprofile(profile)
    try:
        program()
    finally:
        sys.setprofile(None)


def interrupt_at_every_point():
    program, points = every_way_of_switching(), {}
    program(), program()
    expected = real_torch_facts(), patchable_state()
    watching(program, points.setdefault)
    reached, arrived = 0, []
    for target in points:

        def interrupt(point, target=target):
            if point == target:
                sys.setprofile(None)
                arrived.append(point)
                raise KeyboardInterrupt

        try:
            watching(program, interrupt)
        except KeyboardInterrupt:
            assert torch_is_whole(expected), target  # while the traceback still holds the frames
            reached += 1
        else:
            assert target not in arrived, f"lost at {target}"
        assert torch_is_whole(expected), target
    assert reached > 0.9 * len(points) > 100, (reached, len(points))
    program()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.parametrize("trial", [interrupt_at_random_moments, interrupt_at_every_point])
def test_interrupts_arrive_and_leave_torch_whole(trial):
    """In a new interpreter: Python drops an error in a finalizer or collector callback, and other tests leave some."""
    done = subprocess.run([sys.executable, __file__, trial.__name__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
