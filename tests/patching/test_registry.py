"""The registry, on libraries that the tests write."""

import importlib
import inspect
import pickle
import sys
import threading
import types
from unittest import mock

import pytest
import torch

import torch_fake
from torch_fake.patching import Scope, patch, registry, ways, when_imported


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The name of a package that can be imported. Patches that a test declares for it are forgotten afterwards."""
    name = "patched_library"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("def function(): return 'original'\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    ours = [each for each in registry.declared() if each.why == "of a test"]
    registry._declared[:] = [each for each in registry._declared if each not in ours]
    for layer in registry._LAYERS:
        layer.installers = {installer: each for installer, each in layer.installers.items() if each not in ours}
        layer.waiting = {module: queue for module, queue in layer.waiting.items() if not set(queue) & set(ours)}
    sys.modules.pop(name, None)


def declare(owner, label="patched", name="function", **options):
    patch(owner, name, why="of a test", **options)(lambda original: f"{label} {original()}")


def unpatched_lines(mode):
    return [note.text for note in mode.notes if note.text.startswith("Unpatched")]


def test_a_patch_waits_for_its_module_and_acts_only_on_threads_in_a_mode(library):
    declare(library)
    elsewhere = []
    with torch_fake.FakeTensorMode() as mode:
        module = importlib.import_module(library)
        assert module.function() == "patched original"
        thread = threading.Thread(target=lambda: elsewhere.append(module.function()))
        thread.start()
        thread.join()
    assert elsewhere == ["original"] and not unpatched_lines(mode)
    assert not hasattr(module.function, "__wrapped__")


BREAKAGES = {
    "missing target": lambda library: declare(library, name="renamed"),
    "missing class": lambda library: declare(f"{library}:Renamed"),
    "vanished module": lambda library: declare(f"{library}.vanished"),
    "adapter that raises": lambda library: when_imported(library, why="of a test")(lambda module: 1 / 0),
    "installer that raises": lambda library: patch(library, "function", why="of a test", way=ways.value)(len),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_patch_that_cannot_be_made_is_one_line_and_the_import_works(library, breakage):
    BREAKAGES[breakage](library)
    with torch_fake.FakeTensorMode() as mode:
        assert not unpatched_lines(mode)  # the library is not in use yet
        module = importlib.import_module(library)
        assert module.function() == "original" and not hasattr(module, "renamed")
    (line,) = unpatched_lines(mode)
    assert library in line and "\n" not in line


def test_a_target_that_may_be_absent_and_a_blocked_import_are_no_problem(library):
    declare(library, name="renamed", if_absent="skip")
    with torch_fake.FakeTensorMode() as mode:
        importlib.import_module(library)
    declare(library)
    sys.modules[library] = None
    with mode:
        assert not unpatched_lines(mode)


def test_the_later_patch_is_the_outer_however_the_owner_is_spelled(library):
    module = importlib.import_module(library)
    declare(library, "first")
    declare(module, "second")
    declare(library, "third")
    for _ in range(2):
        with torch_fake.FakeTensorMode():
            assert module.function() == "third second first original"


def test_an_adapter_that_lifts_the_patches_does_not_double_them(library):
    """Importing a part of torch lifts them."""

    def adapt(module):
        with registry.lifted():
            pass

    declare(library)
    when_imported(library, why="of a test")(adapt)
    with torch_fake.FakeTensorMode():
        assert importlib.import_module(library).function() == "patched original"


def test_a_mock_that_outlives_the_mode_does_not_double_a_patch(library):
    module = importlib.import_module(library)
    original, mocked = module.function, mock.patch.object(module, "function")
    declare(library)
    with torch_fake.FakeTensorMode():
        mocked.start()
    mocked.stop()
    with torch_fake.FakeTensorMode():
        assert module.function() == "patched original"
    assert module.function is original


def test_an_interrupt_while_patches_are_lifted_loses_none(library):
    module, interrupts = importlib.import_module(library), [KeyboardInterrupt()]

    def undo():
        if interrupts:
            raise interrupts.pop()

    patch(library, why="of a test", way=ways.custom)(lambda undos: undos.append(undo))
    declare(library)
    with torch_fake.FakeTensorMode():
        with pytest.raises(KeyboardInterrupt), registry.lifted():
            pass
        assert module.function() == "patched original"


def test_a_shortcut_is_not_taken_where_values_matter(library):
    module, seen = importlib.import_module(library), []
    declare(library, scope=Scope.SHAPES_ONLY)
    with torch_fake.FakeTensorMode():
        seen.append(module.function())
    with torch_fake.FakeTensorMode(propagate_real_tensors=True):
        seen.append(module.function())
    torch_fake.trace(lambda x: seen.append(module.function()) or x + 1, torch.ones(2))
    assert seen[0] == "patched original" and set(seen[1:]) == {"original"} and len(seen) > 2


def test_every_patch_has_a_reason(mode):
    assert [each.target for each in registry.declared() if len(each.why.split()) < 3] == []


def test_patched_functions_can_be_pickled_in_a_mode(mode):
    sites = [each.site() for each in registry.declared() if each.is_applied and each.name and not each.scope.needs_run]
    ways_of_functions = (ways.call, ways.everywhere, ways.answer, ways.torch_function, ways.torch_factory)
    names = {each.target for each in registry.declared() if each.way in ways_of_functions}
    functions = {
        name: getattr(site.owner, site.name)
        for site in sites
        if site and isinstance(site.owner, types.ModuleType) and (name := f"{site.owner.__name__}.{site.name}") in names
    }
    assert {"torch.load", "torch.cuda.device_count", "torch.tensor"} <= functions.keys()
    functions |= {"from_numpy": torch.from_numpy, "method": torch.Tensor.new_tensor}
    if hasattr(torch.jit, "script"):
        functions["script"] = torch.jit.script

    def survives(function):
        try:
            return pickle.loads(pickle.dumps(function)) == function
        except (pickle.PicklingError, AttributeError):
            return False

    assert [name for name, each in functions.items() if not inspect.isclass(each) and not survives(each)] == []
