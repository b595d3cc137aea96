import functools
import sys
from types import ModuleType

import pytest
import torch
from torch import Generator, Stream, tensor, zeros
from torch import tensor as renamed

import torch_fake
from torch_fake import FakeTensorMode


def test_names_imported_before_the_mode_know_the_virtual_gpu():
    with FakeTensorMode(), torch.cuda.device(1):
        made = tensor([1], device="cuda"), zeros(1, device=1), Generator("cuda:1"), Stream()
        assert renamed([1], device="cuda").device.index == 1
        assert {each.device for each in made} == {torch.device("cuda:1")}
    assert tensor is torch.tensor and Generator is torch.Generator


def test_a_notebook_imports_and_redefines_names_between_modes(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    with FakeTensorMode():
        pass
    exec("from torch.distributed import recv_object_list", vars(notebook))
    with FakeTensorMode(), torch_fake.as_rank(nproc_per_node=2):
        torch.distributed.init_process_group("gloo")
        with pytest.raises(torch_fake.DataDependentOutputException, match="--rank 1"):
            notebook.recv_object_list([None], 1)
    notebook.recv_object_list = lambda: "the program's own"
    with FakeTensorMode():
        assert notebook.recv_object_list() == "the program's own"


def test_compiled_code_that_uses_such_a_name_is_traced_once():
    graphs = []
    compiled = torch_fake.compile(lambda x: x + zeros(2) + tensor(1), backend=lambda g, _: graphs.append(g) or g)
    assert [compiled(torch.ones(2)).tolist() for _ in range(3)] == [[2, 2]] * 3 and len(graphs) == 1


def test_a_function_is_found_under_another_wrapper_and_in_any_kind_of_module(monkeypatch):
    class Special(ModuleType):
        pass

    original = torch.distributed.recv_object_list
    wrapper = functools.wraps(original)(lambda *args: original(*args))
    monkeypatch.setitem(sys.modules, "__main__", module := Special("__main__"))
    module.recv_object_list = wrapper
    with FakeTensorMode(), torch_fake.as_rank(nproc_per_node=2):
        torch.distributed.init_process_group("gloo")
        with pytest.raises(torch_fake.DataDependentOutputException, match="--rank 1"):
            module.recv_object_list([None], 1)
    assert module.recv_object_list is wrapper
