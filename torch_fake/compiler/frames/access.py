"""Attributes and items, looked up as Python does, but without running any of the program's code."""

from __future__ import annotations

import collections
import types
from typing import Any

from torch_fake.compiler.frames.guards import class_attribute, same, slot
from torch_fake.compiler.frames.policy import C_DESCRIPTORS, MEMOISED, Kind, container_base
from torch_fake.compiler.frames.unseen import MISSING, PLAIN, UNKNOWN, Member, Returned, Unsupported, is_unseen
from torch_fake.compiler.frames.world import World, item_label, name_of

_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType, type(collections.namedtuple("_", "a").a))  # type: ignore[attr-defined]
_BINDS_WITHOUT_RUNNING = (types.FunctionType, MEMOISED, *C_DESCRIPTORS)


def python_method(world: World, owner: Any, name: str) -> types.FunctionType | None:
    """The special method that an operation on `owner` runs, if it is written in Python."""
    method = world.class_attribute(type(owner), name)
    if world.kind(owner) in (Kind.INSTANCE, Kind.CONTAINER) and _is_borrowed(method, name):
        raise Unsupported(f"{type(owner).__qualname__}.{name} is {name_of(method)}, which cannot be watched")
    return method if type(method) is types.FunctionType else None


def _is_borrowed(method: Any, name: str) -> bool:
    """Whether a special method has no frame and is not the built-in one, as in `__getitem__ = dict.get`."""
    function = method.__func__ if type(method) in (staticmethod, classmethod) else method
    if method is MISSING or method is None or type(function) in (types.FunctionType, MEMOISED):
        return False
    return type(method) not in C_DESCRIPTORS or method.__name__ != name


def load_attribute(world: World, owner: Any, name: str) -> Any:
    kind = world.kind(owner)
    if owner is PLAIN:
        return Returned(world.policy.result_code, PLAIN)
    if kind is Kind.UNSEEN:
        return _load_from_anything(world, owner, name)
    if type(owner) is super:
        return _load_from_super(world, owner, name)
    if kind is Kind.CONSTANT:
        value = getattr(owner, name, MISSING)
        if not world.is_value(value):
            world.pin(value, f"{owner}.{name}")
        return value
    if getter := python_method(world, owner, "__getattribute__"):
        return world.run_python(getter, [owner])
    value = load_stored_attribute(world, owner, name)
    return _load_computed(world, owner, name) if value is MISSING else value


def _load_computed(world: World, owner: Any, name: str) -> Any:
    reader = world.class_attribute(type(owner), "__getattr__")
    if issubclass(type(owner), dict) and (reader is dict.get or reader is dict.__getitem__):
        return load_stored_item(world, owner, name)
    fallback = python_method(world, owner, "__getattr__")
    if issubclass(type(owner), types.ModuleType) and fallback is None:
        fallback = _own_attribute(world, owner, "__getattr__")
        if _is_borrowed(fallback, "__getattr__"):
            raise Unsupported(f"the __getattr__ of {owner.__name__} is {name_of(fallback)}, which cannot be watched")
    if type(fallback) is types.FunctionType:
        return world.run_python(fallback, [owner])
    if world.kind(owner) is Kind.OPAQUE:
        world.escape([owner])
    return UNKNOWN


def load_stored_attribute(world: World, owner: Any, name: str) -> Any:
    """As `object.__getattribute__` does."""
    cls = type(owner)
    if name == "__class__":
        return cls
    inherited = world.class_attribute(cls, name)
    if cls is types.MethodType and inherited is MISSING:
        return load_stored_attribute(world, owner.__func__, name)
    if inherited is MISSING or not hasattr(type(inherited), "__set__"):
        if issubclass(cls, type):
            if (defined := world.class_attribute(owner, name)) is not MISSING:
                return _bind(world, defined, MISSING, owner, name)
        elif (own := _own_attribute(world, owner, name)) is not MISSING:
            return own
    return inherited if inherited is MISSING else _bind(world, inherited, owner, cls, name)


def _own_attribute(world: World, owner: Any, name: str) -> Any:
    attributes = world.attributes(owner)
    return MISSING if attributes is None else world.entry(attributes, name, f"{world.label(owner)}.{name}")


def _bind(world: World, found: Any, owner: Any, cls: type, name: str) -> Any:
    """Run the descriptor protocol. `owner` is MISSING where the attribute is read from the class itself."""
    kind = type(found)
    if not hasattr(kind, "__get__") or kind is types.MethodType:
        return found
    if kind in (staticmethod, classmethod):
        (function,) = world.parts(found, "__func__")
        return function if kind is staticmethod else types.MethodType(function, cls)
    if getter := python_method(world, found, "__get__"):
        return world.run_python(getter, [found, owner])
    if owner is MISSING:
        return found.__get__(None, cls) if kind is types.ClassMethodDescriptorType else found
    if issubclass(kind, _BINDS_WITHOUT_RUNNING):
        return types.MethodType(found, owner) if owner is None else found.__get__(owner, cls)
    if world.policy.is_temporary(found) and issubclass(cls, types.ModuleType):
        return _load_patched(world, owner, name)
    if issubclass(kind, property):
        (getter,) = world.parts(found, "fget")
        if type(getter) is types.FunctionType:
            return world.run_python(getter, [owner])
    if name == "__dict__" and not issubclass(cls, type):
        return world.attributes(owner)
    if world.kind(owner) is Kind.LEAF:
        return Returned(world.policy.result_code, PLAIN)
    if not issubclass(kind, _FIELDS):
        raise Unsupported(f"{world.label(owner)}.{name} is {name_of(found)}, which cannot be watched")
    value, source = slot(found, owner), world.source(owner)
    if source is None:
        return value
    return world.load(f"slot({world.guards.constant(found)}, {source.variable})", f"{source.label}.{name}", value)


def _load_patched(world: World, module: Any, name: str) -> Any:
    """A function is judged by the real one, and a flag has to be what it really is."""
    value, real = getattr(module, name, MISSING), _own_attribute(world, module, name)
    if not (callable(value) and callable(real)) and not same(value, real):
        raise Unsupported(f"{module.__name__}.{name} has another value during tracing")
    return real


def _load_from_super(world: World, proxy: Any, name: str) -> Any:
    after, owner, cls = proxy.__thisclass__, proxy.__self__, proxy.__self_class__
    found = world.class_attribute(cls, name, after)
    return UNKNOWN if found is MISSING else _bind(world, found, MISSING if owner is cls else owner, cls, name)


def _load_from_anything(world: World, owner: Any, name: str) -> Member:
    """The owner may be any object that has been met, so guard this attribute of each."""
    if name == "__dict__":
        raise Unsupported("the frame reads all attributes of an object that cannot be identified")
    world.escape([owner])
    for source in world.met_since(name):
        candidate = source.value
        if world.kind(candidate) is not Kind.OPAQUE and _stores(candidate, name):
            found = load_stored_attribute(world, candidate, name)
            if type(found) is not types.BuiltinFunctionType or issubclass(type(candidate), types.ModuleType):
                world.escape([found])
    return Member(name)


def _stores(owner: Any, name: str) -> bool:
    if issubclass(type(owner), type):
        return class_attribute(owner, name) is not MISSING
    if type(class_attribute(type(owner), name)) not in (type(MISSING), *C_DESCRIPTORS):
        return True
    return bool(type(owner).__dictoffset__) and name in object.__getattribute__(owner, "__dict__")


def store_attribute(world: World, owner: Any, name: str, value: Any, *, bypasses_class: bool = False) -> None:
    """`value` is MISSING for a deletion."""
    if is_unseen(owner) or is_unseen(name):
        raise Unsupported("the frame sets an attribute of an object that may have been there before the call")
    special = "__delattr__" if value is MISSING else "__setattr__"
    if not bypasses_class and world.class_attribute(type(owner), special) is dict.__setitem__:
        return store_item(world, owner, name, value, bypasses_class=True)
    setter = None if bypasses_class else python_method(world, owner, special)
    if setter is not None:
        world.run_python(setter, [owner, value])
        return
    found = world.class_attribute(type(owner), name)
    if issubclass(type(found), property) or (found is not MISSING and python_method(world, found, "__set__")):
        for function in world.parts(found, "fset", "fdel") if issubclass(type(found), property) else ():
            world.escape([function])
    elif world.kind(owner) is Kind.LEAF:
        raise Unsupported(f"the frame sets .{name} of {world.label(owner)}")
    elif world.source(owner) is None:
        world.escape([value])
    else:
        is_in_dict = not issubclass(type(owner), type) and not hasattr(type(found), "__set__")
        if not is_in_dict or not store_entry(
            world, world.attributes(owner), name, value, f"{world.label(owner)}.{name}"
        ):
            raise Unsupported(f"the frame changes {world.label(owner)}.{name}")


def store_entry(world: World, container: Any, key: Any, value: Any, label: str) -> bool:
    """Whether an item of an older container may be set or deleted: that changes nothing, or can be replayed."""
    is_keyed = issubclass(type(container), dict) and world.is_value(key) and type(key) is not slice
    if is_keyed and not is_unseen(value) and dict.get(container, key, MISSING) is value:
        return world.entry(container, key, label) is value or world.may_change(container, key)
    if not world.may_change(container, MISSING if value is MISSING else key):
        return not is_keyed and not is_unseen(value) and lookup(world, container, key) is value
    world.escape([key, value])
    return True


def load_item(world: World, container: Any, key: Any) -> Any:
    if not is_unseen(container) and (getter := python_method(world, container, "__getitem__")):
        return world.run_python(getter, [container, key])
    return load_stored_item(world, container, key)


def load_stored_item(world: World, container: Any, key: Any) -> Any:
    """As the built-in base's `__getitem__` does."""
    value = lookup(world, container, key)
    if value is not MISSING and value is not UNKNOWN:
        return value
    if issubclass(type(container), collections.defaultdict) and world.source(container):
        raise Unsupported(f"reading {world.label(container)} may add a key to it")
    return UNKNOWN if value is MISSING else world.run_compiled([container, key])


def lookup(world: World, container: Any, key: Any) -> Any:
    """The item, MISSING if there is none, or UNKNOWN if that takes more than one guard to tell."""
    if world.kind(container) is Kind.CONTAINER:
        base = container_base(type(container))
        if issubclass(base, dict) and world.is_value(key) and (type(key) is not slice):
            return world.entry(container, key, item_label(world.label(container), key))
        if base in (list, tuple) and type(key) is int:
            return world.element(container, key)
    elif issubclass(type(container), tuple) and type(key) is int and world.source(container) is None:
        return container[key] if -len(container) <= key < len(container) else MISSING  # such as a tensor's shape
    return UNKNOWN


def store_item(world: World, container: Any, key: Any, value: Any, *, bypasses_class: bool = False) -> None:
    """`value` is MISSING for a deletion."""
    if is_unseen(container) and container is not PLAIN:
        raise Unsupported("the frame changes a container that may have been there before the call")
    name = "__delitem__" if value is MISSING else "__setitem__"
    if not bypasses_class and container is not PLAIN and (setter := python_method(world, container, name)):
        world.run_python(setter, [container, key, value])
    elif world.kind(container) is Kind.LEAF or world.source(container) is None:
        world.escape([key, value])
    else:
        shown = item_label(world.label(container), key) if world.is_value(key) else world.label(container)
        if not store_entry(world, container, key, value, shown):
            raise Unsupported(f"the frame changes {shown}")


def contains(world: World, container: Any, key: Any) -> None:
    if not is_unseen(container) and python_method(world, container, "__contains__"):
        return
    if not issubclass(type(container), dict) or lookup(world, container, key) is UNKNOWN:
        world.escape([container, key])


def measure(world: World, value: Any) -> None:
    """For `len` and tests of truth, which read no item."""
    if world.kind(value) is Kind.CONTAINER:
        world.length(value)
    elif world.kind(value) is Kind.OPAQUE:
        world.escape([value])
    elif world.kind(value) is Kind.INSTANCE:
        for name in ("__bool__", "__len__"):  # without them it is true, until its class gets one
            world.class_attribute(type(value), name)
