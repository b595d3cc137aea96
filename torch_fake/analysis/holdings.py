"""Who holds each device's memory. Sizes come from the allocator on a GPU, and from storages on the host."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_fake._torch.cuda import running_node
from torch_fake._torch.memory import ACCUMULATE_GRAD
from torch_fake.analysis import ledger as categories
from torch_fake.analysis.ledger import Entry, Ledger
from torch_fake.analysis.quantities import formula_of
from torch_fake.analysis.sites import BACKWARD, FORWARD, OPTIMIZER, Layer, Site, Sites, script_line
from torch_fake.costs.sizes import UnboundedSize, concrete, new_storages
from torch_fake.cuda.allocator import Block, CachingAllocator
from torch_fake.cuda.memory.workspaces import Workspace
from torch_fake.engine.arguments import Args, Kwargs, tensors_in
from torch_fake.engine.contents import Contents
from torch_fake.engine.frames import Line
from torch_fake.engine.observers import Hook, Observer
from torch_fake.engine.operators import Operator
from torch_fake.engine.tensor import FakeTensor
from torch_fake.mode import FakeTensorMode

aten = torch.ops.aten

_FILLED = {aten.zeros_like, aten.full_like, aten.zeros, aten.full}
_NOT_COMPUTED = {
    *_FILLED, aten.empty, aten.empty_like, aten.empty_strided, aten.ones, aten.ones_like, aten.arange, aten.rand,
    aten.randn, aten.randint, aten.randperm, aten.rand_like, aten.randn_like, aten.new_empty, aten.new_zeros,
    aten.new_empty_strided, aten.lift_fresh, aten.clone, aten._to_copy, aten.stack, aten.cat,
}  # fmt: skip
_MAKES_GRADIENTS = {"detach", "clone", "new_empty_strided"}  # how autograd comes by a leaf's `.grad`


def _first_guess(owner: Any, phase: str) -> int:
    if not isinstance(owner, Contents):
        return categories.WORKSPACES if isinstance(owner, Workspace) else categories.TEMPORARIES
    if phase == FORWARD:
        return categories.ACTIVATIONS
    if phase == OPTIMIZER and owner.origin.source in _FILLED:
        return categories.OPTIMIZER_STATE
    if phase in (BACKWARD, OPTIMIZER):
        return categories.TEMPORARIES
    is_computed = owner.origin.source not in _NOT_COMPUTED and not isinstance(owner.origin.source, str)
    return categories.ACTIVATIONS if is_computed else categories.OTHER


class Shortage(NamedTuple):
    nbytes: int  # by how much reserved memory and the context passed the capacity
    requested: int
    phase: str
    site: Site
    script_line: Line | None


class GpuHoldings:
    """A watcher of one allocator. Unlike the allocator's own peaks, these survive the program's resets."""

    def __init__(self, allocator: CachingAllocator, sites: Sites) -> None:
        self.allocator, self._sites = allocator, sites
        self.ledger = Ledger(lambda: allocator.reserved_bytes)
        self.peak_reserved = allocator.reserved_bytes
        self.first_shortage: Shortage | None = None
        self.worst_shortage: Shortage | None = None
        self._overflows = 0 if allocator.overflow is None else allocator.overflow.count
        for block in allocator.allocated_blocks():
            category = categories.WORKSPACES if isinstance(block(), Workspace) else categories.OTHER
            self.ledger.add(block, _entry_of(block, category, None))
        allocator.watchers += (self,)

    def detach(self) -> None:
        self.allocator.watchers = tuple(watcher for watcher in self.allocator.watchers if watcher is not self)

    def allocated(self, block: Block, grew: bool) -> None:
        place = phase, site = self._sites.locate()
        self.ledger.add(block, _entry_of(block, _first_guess(block(), phase), site), place)
        if grew:
            self.peak_reserved = max(self.peak_reserved, self.allocator.reserved_bytes)
            self._note_shortage(block, phase, site)

    def _note_shortage(self, block: Block, phase: str, site: Site) -> None:
        overflow = self.allocator.overflow
        if overflow is not None and overflow.count > self._overflows:
            self._overflows = overflow.count
            shortage = Shortage(overflow.latest_shortage, block.requested, phase, site, script_line())
            self.first_shortage = self.first_shortage or shortage
            if self.worst_shortage is None or shortage.nbytes > self.worst_shortage.nbytes:
                self.worst_shortage = shortage

    def freed(self, block: Block) -> None:
        self.ledger.remove(block)

    def handed_over(self, old: Block, new: Block) -> None:
        if old in self.ledger.live:
            self.ledger.live[new] = self.ledger.live.pop(old)


def _entry_of(block: Block, category: int, site: Site | None) -> Entry:
    formula = formula_of(getattr(block(), "nbytes", 0))
    return Entry(block.size, block.requested, formula, category, site)


class Holdings(Observer):
    def __init__(self, mode: FakeTensorMode) -> None:
        self.mode = mode
        self.sites = Sites(self.claim_for_module)
        self.gpus: dict[int, GpuHoldings] = {}
        self.host = Ledger()
        self.unsized = 0
        self._dead: deque[weakref.ref[Contents]] = deque()

    def start(self) -> None:
        self.mode.memory.apply_to_all(self, self._follow)
        self._adopt_earlier_tensors()
        for ledger in (self.host, *(gpu.ledger for gpu in self.gpus.values())):
            ledger.start_from_here()
        self.mode.add_observer(self)

    def stop(self) -> None:
        self.mode.remove_observer(self)
        self.mode.memory.withdraw(self)
        for gpu in self.gpus.values():
            gpu.detach()

    def _follow(self, allocator: CachingAllocator) -> None:
        self.gpus[allocator.device] = GpuHoldings(allocator, self.sites)

    def _adopt_earlier_tensors(self) -> None:
        """Nothing lists a mode's tensors, since that would slow every op. The garbage collector knows them."""
        if not self.mode.interned:
            return
        tensors = [each for each in gc.get_objects() if issubclass(type(each), FakeTensor) and hasattr(each, "_meta")]
        ours = [tensor for tensor in tensors if self.mode.is_our_fake(tensor)]
        for tensor in ours:
            if tensor.is_cpu:
                self._hold_on_host(tensor._contents, None)
        for tensor in ours:
            if isinstance(tensor, nn.Parameter):
                self.claim_parameter(tensor)

    def watch(self, op: Operator, args: Args, kwargs: Kwargs, result: Any) -> Hook | None:
        places = [place for place, tensor in new_storages(args, kwargs, result) if tensor.is_cpu]
        classify = (
            self._if_gradient if op.name in _MAKES_GRADIENTS else self._if_moved if op.name == "_to_copy" else None
        )
        if not places:
            return classify

        def hold(args: Args, kwargs: Kwargs, result: Any) -> None:
            outputs = (result,) if type(result) is FakeTensor else tensors_in((result,))
            for place in places:
                self._hold_on_host(outputs[place]._contents, self.sites.locate())
            if classify is not None:
                classify(args, kwargs, result)

        return hold

    def storage_resized(self, contents: Contents, device: torch.device) -> None:
        if device.type == "cpu":
            self._forget_dead()
            self.host.remove(weakref.ref(contents))
            self._hold_on_host(contents, self.sites.locate())

    def _hold_on_host(self, contents: Contents, place: tuple[str, Site] | None) -> None:
        if self._dead:
            self._forget_dead()
        key = weakref.ref(contents, self._dead.append)
        if key in self.host.live:
            return
        try:
            nbytes = concrete(contents.nbytes)
        except UnboundedSize:
            self.unsized += 1
            return
        category, site = (categories.OTHER, None) if place is None else (_first_guess(contents, place[0]), place[1])
        self.host.add(key, Entry(nbytes, nbytes, formula_of(contents.nbytes), category, site), place)

    def _forget_dead(self) -> None:
        with contextlib.suppress(IndexError):  # also if another thread empties it
            while True:
                self.host.remove(self._dead.popleft())

    def _if_gradient(self, args: Args, kwargs: Kwargs, result: Any) -> None:
        node = running_node()
        if type(node) is ACCUMULATE_GRAD:
            leaf = next(self._entries(node.variable), None)
            self._claim(result, categories.GRADIENTS, leaf and leaf[1].layer)

    def _if_moved(self, args: Args, kwargs: Kwargs, result: Any) -> None:
        """`Module.to` copies each parameter with autograd off."""
        if not torch.is_grad_enabled() and not self.sites.thread.layers and isinstance(args[0], nn.Parameter):
            self._claim(result, categories.PARAMETERS, None)

    def claim_parameter(self, parameter: Tensor, layer: Layer | None = None) -> None:
        self._claim(parameter, categories.PARAMETERS, layer)
        if parameter.is_leaf and parameter.grad is not None:
            self._claim(parameter.grad, categories.GRADIENTS, layer)

    def claim_for_module(self, module: nn.Module, layer: Layer) -> None:
        for parameter in module._parameters.values():
            if parameter is not None:
                self._claim(parameter, categories.PARAMETERS, layer)
        for buffer in module._buffers.values():
            if buffer is not None:
                self._claim(buffer, categories.OTHER, layer)

    def claim_for_optimizer(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                own = next(self._entries(parameter), None)
                layer = own and own[1].layer
                self.claim_parameter(parameter, layer)
                for state in tensors_in(optimizer.state.get(parameter, {}).values()):
                    self._claim(state, categories.OPTIMIZER_STATE, layer)

    def _claim(self, tensor: Tensor, category: int, layer: Any) -> None:
        """Parameters stay parameters, and a tied one stays with its first module."""
        for ledger, entry in self._entries(tensor):
            was_parameter = entry.category == categories.PARAMETERS
            if entry.category != category and not was_parameter:
                ledger.classify(entry, category)
            if layer is not None and not (was_parameter and entry.layer is not None):
                entry.layer = layer

    def _entries(self, tensor: Tensor) -> Iterator[tuple[Ledger, Entry]]:
        if not isinstance(tensor, FakeTensor):
            for name in tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ():
                if isinstance(inner := getattr(tensor, name), Tensor):
                    yield from self._entries(inner)
            return
        contents, gpu = tensor._contents, self.gpus.get(tensor._meta.device.index)
        ledger, key = (self.host, weakref.ref(contents)) if gpu is None else (gpu.ledger, contents.allocation)
        if (entry := ledger.live.get(key)) is not None:
            yield ledger, entry


def count_as_gradients(tensor: Tensor) -> None:
    """For a buffer of gradients that no parameter holds, such as one that DDP makes during forward."""
    for observer in tensor.fake_mode.observers if isinstance(tensor, FakeTensor) else ():
        if isinstance(observer, Holdings):
            observer._claim(tensor, categories.GRADIENTS, None)
