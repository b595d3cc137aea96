"""TEMPORARY: the old entry points, until every patch is declared with `patching.patch`."""

# ruff: noqa
# mypy: ignore-errors
from torch_fake.patching import patch, ways, Scope
from torch_fake.patching import when_imported as _when
from torch_fake.patching.interrupts import Undo as Undo
from torch_fake.patching.proxies import original_of as original_of
from torch_fake.patching.registry import hold as hold, release as release, lifted as lifted
import torch

W = "TODO"


def while_held(install):
    patch(torch, way=ways.custom, why=W)(install)


def assign(owner, name, make):
    patch(owner, name, way=ways.value, why=W, if_absent="add")(make)


def replaces(owner, *names):
    return patch(owner, *names, why=W) if names else (lambda f: f)


def when_imported(name):
    return _when(name, why=W)


def computed(module, name, compute):
    patch(module, name, way=ways.attribute, why=W, if_absent="add")(compute)


def constant(module, name, value):
    computed(module, name, lambda: value)


def answers(module, *names):
    return patch(module, *names, way=ways.answer, why=W, if_absent="add")


def replace_function(name, replacement, *, only_for_integers=False):
    patch(torch, name, way=ways.torch_factory if only_for_integers else ways.torch_function, why=W)(replacement)


def replace_method(name, replacement):
    patch(torch.Tensor, name, way=ways.method, why=W)(replacement)


def replace_class(name, construct, module=torch):
    patch(module, name, way=ways.torch_class, why=W)(construct)


def constructs(kind, construct):
    patch(kind, "__new__", way=ways.constructor, why=W)(construct)


def replace_everywhere(home, replacements):
    for name, replacement in replacements.items():
        patch(home, name, way=ways.everywhere, why=W)(replacement)
