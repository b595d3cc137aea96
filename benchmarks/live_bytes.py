"""The profile's peak on fake CPU against the peak of live tensor bytes in a real CPU run, across model_zoo.py.

    python benchmarks/live_bytes.py [MODEL_TYPE ...]

Each run includes building the model. Exits with 1 if a peak is more than 1% off.
"""

import gc
import sys
import weakref
from typing import Any

import torch
import transformers
from model_zoo import ZOO, build
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_fake

TOLERANCE = 0.01


class LiveBytes(TorchDispatchMode):
    """Follows real storages, and shares no code with the profile."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
                self.note(tensor.untyped_storage())
        self.peak = max(self.peak, self.live)
        return result

    def note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self.forget, id(storage))
        self.live += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)] = storage.nbytes()

    def forget(self, key: int) -> None:
        self.live -= self.sizes.pop(key)


def train(model_type: str, with_optimizer: bool) -> None:
    torch.manual_seed(0)
    model, inputs = build(model_type)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(1 + with_optimizer):
        model(**inputs).loss.backward()
        if with_optimizer:
            optimizer.step()
            optimizer.zero_grad()


def peaks(model_type: str, with_optimizer: bool) -> tuple[int, int]:
    with LiveBytes() as real:
        train(model_type, with_optimizer)
    with torch_fake.profile(torch_fake.FakeTensorMode()) as profile:
        train(model_type, with_optimizer)
    return profile.report().host.peak_allocated_bytes, real.peak


def main() -> int:
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    gc.disable()  # so that cycles are not collected at different moments in the two runs
    errors = []
    print(f"{'':14}{'forward and backward':>34}{'two AdamW steps':>34}")
    for name in sys.argv[1:] or ZOO:
        build(name)  # its imports are no part of either run
        pairs = [peaks(name, with_optimizer) for with_optimizer in (False, True)]
        print(f"{name:14}" + "".join(f"{ours:12,} /{real:11,}{ours / real - 1:+9.2%}" for ours, real in pairs))
        errors += [abs(ours / real - 1) for ours, real in pairs]
    within = sum(error <= TOLERANCE for error in errors)
    print(f"{within}/{len(errors)} within 1%, {errors.count(0)} to the byte; the worst is off by {max(errors):.2%}")
    return int(within < len(errors))


if __name__ == "__main__":
    sys.exit(main())
