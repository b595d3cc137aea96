"""One reproduction for each private torch name that the engine leans on. When one fails, its workaround can go."""

import pytest
import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_or_false
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.symbol import SymT, symbol_is_type

from torch_fake._torch import behaviours, data, dispatcher, structured, symbolic, tensors
from torch_fake._torch.custom_ops import lacks_fake_kernel
from torch_fake._torch.symbolic_marks import dynamic_marks, static_marks


class Hollow(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        return NotImplemented


def hollow(*shape, **options):
    return tensors.make_wrapper(Hollow, shape, **options)


def test_a_wrapper_has_a_storage_of_its_own_until_it_is_given_anothers():
    base, view = hollow(8), hollow(2, strides=(1,), storage_offset=3)
    assert tensors.raw_storage(view) is not tensors.raw_storage(base)
    tensors.share_storage(view, base)
    assert tensors.raw_storage(view) is tensors.raw_storage(base)
    assert (view.shape, view.storage_offset()) == ((2,), 3)


def test_a_wrappers_storage_cannot_be_resized_but_set_geometry_grows_it():
    grown = hollow(2)
    with pytest.raises(RuntimeError, match="invalid python storage"):
        tensors.raw_storage(grown).resize_(64)
    tensors.set_geometry(grown, tensors.raw_storage(grown), 0, (2**40,), (1,))
    assert (tensors.raw_storage(grown).nbytes(), tensors.raw_storage(grown).device.type) == (2**42, "cpu")


def test_dlpack_hands_out_a_wrappers_null_pointer_unless_forbidden():
    tensor = hollow(4)
    assert torch.utils.dlpack.to_dlpack(tensor) is not None
    tensors.forbid_raw_access(tensor)
    with pytest.raises(RuntimeError):
        torch.utils.dlpack.to_dlpack(tensor)


def test_the_meta_device_keeps_an_index_that_can_carry_a_gpus():
    assert tensors.raw_device(hollow(1, device="meta:3")) == torch.device("meta:3")


@pytest.mark.parametrize("key", [dispatcher.OVERRIDE_KEY_NAME, dispatcher.AUTOCAST_KEY_NAME])
def test_torch_has_no_kernels_of_its_own_on_our_dispatch_keys(key):
    for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
        (line,) = [line for line in torch._C._dispatch_dump(name).splitlines() if line.startswith(f"{key}:")]
        assert ".cpp" not in line


def test_inside_a_dispatch_the_conj_bit_is_ignored_without_real_kernels():
    number, seen = torch.tensor([1j]).conj(), []

    class Looks(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((number + 0).item())
            with dispatcher.real_kernels():
                seen.append((number + 0).item())
            return func(*args, **(kwargs or {}))

        @classmethod
        def _should_skip_dynamo(cls):
            return False

    with Looks():
        torch.empty(0)
    assert seen == [1j, -1j]


def test_a_custom_op_without_a_fake_kernel_still_has_a_meta_kernel():
    @torch.library.custom_op("workaround::bare", mutates_args=())
    def bare(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert dispatcher.has_kernel(torch.ops.workaround.bare.default, "Meta")
    assert lacks_fake_kernel(torch.ops.workaround.bare.default)


def test_a_python_getitem_breaks_lists_of_tensors():
    class Indexed(torch.Tensor):
        def __getitem__(self, index):
            return "indexed"

    number = torch.tensor(2.0).as_subclass(Indexed)
    with pytest.raises(TypeError, match="0-d"):
        torch.tensor([number])


def test_a_structured_op_has_its_cpp_behind_the_python_meta_kernel():
    gather, (x, index) = torch.ops.aten.gather.default, (torch.empty(2, device="meta"),) * 2
    assert structured.is_structured(gather) and structured.has_python_meta_kernel(gather)
    seen = []

    def answer(func, args, kwargs):
        seen.append(func)
        return kwargs.get("out") if func._schema.is_mutable else func(*args, **kwargs)

    structured.Interceptor(answer).run(gather._op_dk, structured.composite_key(gather), x, 0, index.long())
    assert seen[-1] is torch.ops.aten.gather.out


def test_only_some_ops_take_a_number_for_a_tensor():
    aten = torch.ops.aten
    assert structured.takes_numbers_as_tensors(aten.add.Tensor)
    assert not structured.takes_numbers_as_tensors(aten.atan2.default)
    with pytest.raises(RuntimeError):
        aten.atan2.default(torch.ones(1), 2.0)


def test_a_key_guard_can_be_left_twice_or_without_being_entered():
    before = torch._C._dispatch_tls_local_exclude_set()
    entered, unused = dispatcher.guards_for_ordinary_autograd(), dispatcher.guards_for_ordinary_autograd()
    for guard in entered:
        guard.__enter__()
    for guard in [*entered[::-1], *entered, *unused]:
        guard.__exit__(None, None, None)
    assert torch._C._dispatch_tls_local_exclude_set() == before and torch._C._is_torch_function_enabled()


def test_torch_takes_a_symbols_kind_from_its_first_letter():
    assert symbol_is_type(sympy.Symbol("units"), SymT.UNBACKED_INT)
    assert symbol_is_type(symbolic.declare_symbol(ShapeEnv(), "units", 4, 1, None), SymT.SIZE)


def test_torchs_own_symbols_turn_a_hint_of_one_into_a_constant():
    assert ShapeEnv().create_symbol(1, ConstantSource("batch")) == 1
    assert symbolic.declare_symbol(ShapeEnv(), "batch", 1, 1, None).is_Symbol


def test_guard_or_false_asks_the_environment_and_not_the_node():
    env, asked = ShapeEnv(), []
    size = env.create_symintnode(symbolic.declare_symbol(env, "n", 4, 1, None), hint=4)
    symbolic.forward_questions(env, lambda node, default: asked.append(default) or True)
    assert guard_or_false(size == 5) and asked == [False]


def test_a_guard_can_be_listed_without_becoming_a_fact():
    env = ShapeEnv()
    condition = sympy.Ne(symbolic.declare_symbol(env, "n", 4, 1, None), 1)
    symbolic.add_guard_only(env, condition)
    assert [expr for expr, *_ in symbolic.recorded_guards(env, ())] == [condition]
    assert symbolic.provable(env, condition) is None
    before = symbolic.state_of(env)
    env.evaluate_expr(condition)
    assert symbolic.state_of(env) != before


def test_a_bound_by_another_size_needs_no_run_time_assertion():
    env = ShapeEnv()
    size, count = (
        env.create_symintnode(symbolic.declare_symbol(env, "n", 4, 1, 9), hint=4),
        env.create_unbacked_symint(),
    )
    symbolic.bound_unbacked(count, 0, size)
    assert symbolic.bounds(env, count.node.expr) == (0, 9)
    assert count <= size and not list(symbolic.recorded_assertions(env))


def test_a_shallow_copy_has_no_history_and_a_version_of_its_own():
    pattern = hollow(2, 3, strides=(1, 2))
    with dispatcher.real_kernels():
        first, second = tensors.shallow_copy(Hollow, pattern), tensors.shallow_copy(Hollow, pattern)
    torch.autograd.graph.increment_version(first)
    assert (first.stride(), first._base, first._version, second._version) == ((1, 2), None, 1, 0)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_is_seen_to_be_tracing(pre_dispatch):
    seen = []
    make_fx(lambda x: seen.append(symbolic.is_tracing()) or x + 1, pre_dispatch=pre_dispatch)(torch.ones(1))
    assert seen == [True] and not symbolic.is_tracing()


def test_dynamos_marks_are_attributes_of_the_tensor():
    x = torch.ones(4, 4, 4)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=9)
    torch._dynamo.maybe_mark_dynamic(x, 1)
    torch._dynamo.mark_static(x, 2)
    assert (dynamic_marks(x), static_marks(x)) == ({0: (2, 9), 1: (None, None)}, {2})


def test_a_loaders_iterator_is_a_base_class_and_a_fetcher():
    loader = torch.utils.data.DataLoader([3, 4, 5], batch_size=2)
    fetcher = data.create_fetcher(loader._dataset_kind, loader.dataset, True, loader.collate_fn, False)
    assert isinstance(iter(loader), data.BaseIterator) and fetcher.fetch([0, 2]).tolist() == [3, 5]


def test_a_question_about_this_version_is_asked_of_real_kernels_even_inside_a_mode(mode):
    error = behaviours._error_of(lambda: torch.ones(1, dtype=torch.long) // 0)
    assert error() is RuntimeError and mode.cache_info().misses == 0
