"""Where the program is: in which module, at which line and in which phase of a step."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled, nn

from torch_fake import package
from torch_fake._torch.cuda import next_node_number, node_number, running_node
from torch_fake.analysis.quantities import Tally
from torch_fake.costs.sizes import concrete
from torch_fake.engine.diagnostics.errors import describe_type
from torch_fake.engine.diagnostics.frames import Line, is_user_file, user_frame

FORWARD, BACKWARD, OPTIMIZER, ELSEWHERE = "forward", "backward", "optimizer", "elsewhere"

_REMEMBERED_NODES = 1 << 18
_NEIGHBOURS = (0, *(sign * distance for distance in range(1, 9) for sign in (1, -1)))
_SHOWN_TENSORS = 3
_COMMANDS = os.path.join(package.FOLDER, "cli", "")


class Layer:
    """What is known of one module. Modules that are made anew at every call share one."""

    def __init__(self, name: str, kind: str, parent: Layer | None) -> None:
        self.name, self.kind, self.parent = name, kind, parent
        self.parameters = 0  # its own, without those that it shares with an earlier module
        self.is_lazy = False  # its parameters get their shapes at its first call
        self.calls = 0
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.flops = Tally(), Tally()  # its own, forward and backward
        self.module: Callable[[], nn.Module | None] = lambda: None

    def __getstate__(self) -> dict[str, Any]:
        """An event log names layers, and can be sent to another process. The module stays behind."""
        return {**vars(self), "module": type(None)}


class Site(NamedTuple):
    layer: Layer | None
    line: Line


class _Thread(threading.local):
    stepping = False

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        # Rings, by autograd's number for each node, of where its forward op ran.
        self.numbers = array("q", [-1]) * _REMEMBERED_NODES
        self.sites: list[Any] = [None] * _REMEMBERED_NODES


class Sites:
    """`named(module, layer)` is called when a module gets its layer."""

    def __init__(self, named: Callable[[nn.Module, Layer], None]) -> None:
        self.thread = _Thread()
        self.layers: dict[str, Layer] = {}
        self._named = named
        self._by_module: dict[int, Layer] = {}
        self._copies: Counter[str] = Counter()
        self._interned: dict[tuple[Layer | None, str, int], Site] = {}

    def enter(self, module: nn.Module) -> Layer:
        layer = self._by_module.get(id(module)) or self._name_tree(module)
        self.thread.layers.append(layer)
        return layer

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> Layer | None:
        layer, running = self._by_module.get(id(module)), self.thread.layers
        if layer is None or layer not in running:
            return None
        while running.pop() is not layer:
            pass  # an interrupt skipped that module's hook
        if not layer.calls:
            layer.inputs, layer.outputs = _described(inputs), _described(output)
            if layer.is_lazy:
                layer.parameters = _elements(module.parameters(recurse=False))
        layer.calls += 1
        return layer

    def _name_tree(self, root: nn.Module) -> Layer:
        outer = self.thread.layers[-1] if self.thread.layers else None
        stem = name = type(root).__name__ if outer is None else f"{outer.name}.<{type(root).__name__}>"
        if self._is_taken(stem):  # by another module of its class
            self._copies[stem] += self._is_taken(f"{stem}#{self._copies[stem] + 2}")
            name = f"{stem}#{self._copies[stem] + 2}"
        counted: set[int] = set()
        for path, module in root.named_modules(prefix=name):
            if id(module) not in self._by_module:
                parent = outer if module is root else self.layers.get(path.rpartition(".")[0])
                self._add(path, module, parent, counted)
        return self.layers[name]

    def _is_taken(self, name: str) -> bool:
        return name in self.layers and self.layers[name].module() is not None

    def _add(self, name: str, module: nn.Module, parent: Layer | None, counted: set[int]) -> None:
        layer = self.layers.get(name) or self.layers.setdefault(name, Layer(name, type(module).__name__, parent))
        layer.module = weakref.ref(module, functools.partial(self._by_module.pop, id(module)))
        own = [parameter for parameter in module.parameters(recurse=False) if id(parameter) not in counted]
        counted.update(map(id, own))
        layer.is_lazy = any(map(nn.parameter.is_lazy, own))
        layer.parameters = _elements(own)
        self._by_module[id(module)] = layer
        self._named(module, layer)

    def locate(self) -> tuple[str, Site]:
        """The phase and the site. Backward's work belongs to the site of its forward op."""
        thread, node = self.thread, running_node()
        if node is not None and not is_grad_enabled():
            return BACKWARD, self._site_of_node(node) or self.here()
        site, number = self.here(), next_node_number() - 1
        slot = number % _REMEMBERED_NODES
        joins_graph = thread.numbers[slot] != number and number >= 0
        if joins_graph:
            thread.numbers[slot], thread.sites[slot] = number, site
        if thread.layers or node is not None or (joins_graph and is_grad_enabled()):
            return FORWARD, site
        return OPTIMIZER if thread.stepping else ELSEWHERE, site

    def here(self) -> Site:
        layers, frame = self.thread.layers, user_frame(_is_program)
        key = layers[-1] if layers else None, frame.f_code.co_filename, frame.f_lineno
        return self._interned.get(key) or self._interned.setdefault(key, Site(key[0], Line(*key[1:])))

    def layer_and_direction(self) -> tuple[Layer | None, bool]:
        """The layer that the running op belongs to, and whether it runs in backward, as recomputation does."""
        layers, node = self.thread.layers, running_node()
        if node is None or (layers and is_grad_enabled()):
            return layers[-1] if layers else None, node is not None
        site = self._site_of_node(node)
        return None if site is None else site.layer, True

    def _site_of_node(self, node: Any) -> Site | None:
        """Only ops that allocate leave their site, so the node of a view takes a neighbour's."""
        thread, number = self.thread, node_number(node)
        for offset in _NEIGHBOURS:
            slot = (number + offset) % _REMEMBERED_NODES
            if thread.numbers[slot] == number + offset:
                return thread.sites[slot]
        return None


@functools.lru_cache(maxsize=4096)
def _is_program(file: str) -> bool:
    """Under `inspect`, the training loop is our own."""
    return is_user_file(file) or file.startswith(_COMMANDS)


def script_line() -> Line | None:
    """The innermost line that is not in an installed library."""
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.startswith(_COMMANDS):
        if is_user_file(frame.f_code.co_filename) and "-packages" not in frame.f_code.co_filename:
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def _elements(parameters: Iterable[nn.Parameter]) -> int:
    return sum(concrete(parameter.numel()) for parameter in parameters if not nn.parameter.is_lazy(parameter))


def _tensors(value: Any, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)) and depth < 3:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item, depth + 1)


def _described(value: Any) -> list[str]:
    tensors = [tensor for tensor in _tensors(value) if not tensor.is_nested][:_SHOWN_TENSORS]
    return [describe_type(tensor.dtype, tensor.shape) for tensor in tensors]
