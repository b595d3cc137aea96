"""Each public name works alone in a process that has used no other, and on several threads at once."""

import os
import subprocess
import sys

import pytest

import torch_fake

COND = """f = lambda p, x: torch.cond(p, lambda t: t * 2, lambda t: t - 2, [x])
yes, x = torch.tensor(True), torch.ones(1)
"""
ERRORS = [name for name in torch_fake.__all__ if name.endswith(("Error", "Exception"))]
USES = {
    **dict.fromkeys(ERRORS, "assert str(it('why')) == 'why'"),
    "FakeTensorMode": COND + "with it(): assert f(torch.tensor(False), torch.ones(1, device='cuda')).item() == -1",
    "CrossRefFakeMode": "with it(): assert (torch.ones(2) * 2).tolist() == [2, 2]",
    "FakeTensor": "assert not isinstance(torch.ones(1), it)",
    "trace": COND + "assert it(f, yes, x)(~yes, x) == -1",
    "compile": "assert it(lambda x: x * 2, backend='eager')(torch.ones(1)) == 2",
    "propagate": "it(graph := torch.fx.symbolic_trace(torch.nn.ReLU()), torch.ones(3))\n"
    "assert [*graph.graph.nodes][1].meta['val'].shape == (3,)",
    "eval_shape": COND + "assert it(f, 'bool[]', 'float32[3]').shape == (3,)",
    "Spec": "assert it('2*n').at(n=2).shape == (4,)",
    "sanitizer": COND + "with it.CUDASanitizer(): assert f(torch.empty((), dtype=bool), torch.ones(1).cuda()).is_cuda",
    "as_rank": "with it(3, nproc_per_node=4): assert os.environ['RANK'] == '3'",
    "is_fake": "assert not it(torch.ones(1))",
    "maybe_get_fake_mode": "assert it(torch.ones(1)) is None",
    "unset_fake_temporarily": "with it() as mode: assert mode is None",
    "register_rule": "it('aten.neg')(lambda x: x)",
    "route_of": "assert 'rule' in str(it(torch.ops.aten.convolution.default))",
}
# The rest need an object from another name. They have to load.
PROGRAMS = {name: f"it = torch_fake.{name}\n{USES.get(name, '')}" for name in torch_fake.__all__}
THREADS = """
import threading
mode, problems, start = torch_fake.FakeTensorMode(allow_non_fake_inputs=True), [], threading.Barrier(4)
x, weights = mode.from_tensor(torch.ones(4, 4)), [torch.ones(4, requires_grad=True) for _ in range(50)]
threading.excepthook = lambda failure: problems.append(failure.exc_value)
def work():
    start.wait()
    for n, weight in enumerate(weights):
        assert (x.new_ones(n, 4) @ x * weight).shape == (n, 4)
sys.setswitchinterval(1e-6)
threads = [threading.Thread(target=work) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
assert not problems, problems
"""
PROGRAMS |= {f"threads {turn}": THREADS for turn in range(3)}

# torch is imported once, and each program gets a fork.
DRIVER = """
import os, sys, traceback, torch, torch._dynamo, torch_fake
failed = []
for name, program in {programs!r}.items():
    if not os.fork():
        try:
            exec(program)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    failed += [name] * bool(os.wait()[1])
sys.exit(", ".join(failed) or None)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_each_name_alone():
    done = subprocess.run([sys.executable, "-c", DRIVER.format(programs=PROGRAMS)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
