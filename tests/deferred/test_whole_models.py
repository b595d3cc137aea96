"""What is materialized whole equals an eager run from the same seed, bit for bit."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from torch_fake import FakeTensorMode, is_fake, materialize


def holder(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def tensors_of(module):
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def sharing(tensors):
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors.values()]
    objects = [id(tensor) for tensor in tensors.values()]
    return [addresses.index(each) for each in addresses], [objects.index(each) for each in objects]


def assert_as_eager(build):
    torch.manual_seed(3)
    eager, next_draw = build(), torch.rand(3)
    torch.manual_seed(3)
    with FakeTensorMode(deferred_init=True):
        model = build()
    assert materialize(model) is model
    assert torch.equal(torch.rand(3), next_draw)
    ours, theirs = tensors_of(model), tensors_of(eager)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert [(type(t), t.requires_grad) for t in ours.values()] == [(type(t), t.requires_grad) for t in theirs.values()]
    assert sharing(ours) == sharing(theirs)
    return model, eager


def ties_and_views():
    model = nn.Sequential(nn.Embedding(20, 8, padding_idx=0), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 20))
    model[3].weight = model[0].weight
    model[2].weight.data.t()[2:5].mul_(-2)
    model[2].bias.data = torch.randn(8)
    model[1].register_buffer("row", model[2].weight.detach()[1])
    model[1].bias.requires_grad_(False)
    return model


def initialisers():
    init = nn.init
    fills = [init.trunc_normal_, lambda w: init.trunc_normal_(w, a=1, b=1.5), init.orthogonal_, init.xavier_normal_]
    fills += [lambda w: init.sparse_(w, 0.5), init.eye_, lambda w: init.trunc_normal_(w[:, ::2], std=3)]
    model = nn.Sequential(*(nn.Linear(7, 9) for _ in fills))
    for layer, fill in zip(model, fills, strict=True):
        fill(layer.weight)
    return model


def generators():
    own, first = torch.Generator().manual_seed(5), torch.randn(3)
    drawn, state = torch.randn(20, generator=own), torch.get_rng_state()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(9)
        forked = torch.rand(4)
    after = torch.rand(5)
    torch.set_rng_state(state)
    again, truncated = torch.rand(6), nn.init.trunc_normal_(torch.empty(30), generator=own)
    seed = torch.tensor(torch.initial_seed())
    return holder(first=first, drawn=drawn, forked=forked, after=after, again=again, truncated=truncated, seed=seed)


def reads_its_draws():
    layer, width = nn.Linear(30, 30), int(torch.randint(3, 9, ()))
    weight = torch.randn(width, 20)
    while (outside := weight.abs() > 1).any():
        weight[outside] = torch.randn(int(outside.sum()))
    pieces = torch.empty(3, 4)
    for row in 2, 0, 1:
        pieces[row].normal_().mul_(row)
    layer.weight.data /= layer.weight.std().item() + pieces.max().item()
    return nn.Sequential(layer, holder(weight=weight, order=torch.tensor(torch.randperm(9).tolist())))


def discarded_draws():
    for dtype in torch.float32, torch.float64, torch.bfloat16, torch.complex64:
        for size in 0, 5, 16, 2**16 + 3, 2**17 + 21:
            torch.randn(size, dtype=dtype), torch.empty(size, dtype=dtype).uniform_()
    torch.empty(300, 301).t().normal_(), torch.poisson(torch.rand(9) * 30), torch.randn(3, device="meta")
    torch.native_dropout(torch.ones(40), 0.5, True)
    return nn.Linear(3, 3)


def default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return nn.Sequential(nn.Linear(5, 5), holder(steps=torch.arange(7) / 3))
    finally:
        torch.set_default_dtype(torch.float32)


def through_numpy():
    numpy = pytest.importorskip("numpy")
    array, table = numpy.arange(4.0), torch.zeros(3)
    before = torch.from_numpy(array) + torch.rand(4)
    array += 1
    table.numpy()[1] = 7
    row = torch.from_numpy(array)[2:] * 3
    torch.from_numpy(array)[1:].normal_()
    return holder(before=before, row=row, after=torch.tensor(array * 2), table=table)


def resized():
    grown, out = torch.rand(4), torch.empty(0)
    grown.resize_(8)[4:].normal_()
    return holder(grown=grown.view(2, 4).t_(), out=torch.rand(2, 3, out=out), bits=torch.rand(4).view(torch.int16))


def after_a_step():
    model = nn.Sequential(nn.LazyLinear(6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
    model(torch.randn(5, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


BUILDERS = {
    **{f.__name__: f for f in (ties_and_views, initialisers, generators, reads_its_draws, discarded_draws)},
    **{f.__name__: f for f in (default_dtype, through_numpy, resized, after_a_step)},
    "beyond a view": lambda: holder(a=torch.as_strided_copy((torch.rand(300) * 2).add(1)[180:190], (5,), (1,), 200)),
    "moved": lambda: nn.Conv2d(3, 4, 3).to(torch.bfloat16, memory_format=torch.channels_last),
    "deep copies": lambda: nn.Transformer(8, 2, 2, 1, 16, batch_first=True),
    "copied ties": lambda: copy.deepcopy(ties_and_views()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 5)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 5)),
    "from meta": lambda: nn.Linear(4, 4, device="meta").to_empty(device="cpu").apply(nn.Linear.reset_parameters),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_equals_eager(name):
    assert_as_eager(BUILDERS[name])


VIEWS = [lambda t: t, torch.t, lambda t: t[1:], lambda t: t[:, ::2], lambda t: t[2], torch.diagonal, lambda t: t.data]
WRITES = [
    lambda t, other: t.normal_(),
    lambda t, other: t.uniform_(-1, 2),
    lambda t, other: t.bernoulli_(other.sigmoid().mean()),
    lambda t, other: t.zero_(),
    lambda t, other: t.mul_(1.5).erf_(),
    lambda t, other: t.add_(other.sum()),
    lambda t, other: t.copy_(torch.rand_like(t)),
    lambda t, other: t.masked_fill_(t > 0, 2),
    lambda t, other: nn.init.trunc_normal_(t),
]
MAKES = [
    lambda a, b: torch.randn(6, 6),
    lambda a, b: torch.randint(9, (6, 6)).double(),
    lambda a, b: a.t().clone(),
    lambda a, b: a * b[0],
    lambda a, b: a.half().float() @ b.float(),
    lambda a, b: a.sort(0)[0],
    lambda a, b: torch.cat([a[:2], b[2:]]),
    lambda a, b: a.detach(),
]
places = st.integers(0, 2)
programs = st.lists(
    st.tuples(st.sampled_from(WRITES + MAKES), st.sampled_from(VIEWS), places, places), min_size=3, max_size=15
)


def run(program):
    tensors = [torch.rand(6, 6), torch.ones(6, 6), torch.randn(6, 6)]
    for action, view, first, second in program:
        if action in WRITES:
            action(view(tensors[first]), tensors[second])
        else:
            tensors[first] = action(tensors[second], tensors[first])
    return holder(a=tensors[0], b=tensors[1], c=tensors[2])


@given(programs)
def test_random_programs(program):
    assert_as_eager(lambda: run(program))


@given(programs, st.integers(0, 5), st.integers(1, 6))
def test_rows_agree_with_the_whole_where_draws_are_not_exact(program, start, length):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("torch_fake.deferred.slicing.BLOCK", 12)
        patches.setattr("torch_fake.deferred.materializing._ALWAYS_WHOLE_BYTES", 0)
        with FakeTensorMode(deferred_init=True):
            fakes = list(run(program).buffers())
            parts = [fake[start : start + length].clone() for fake in fakes]
        for fake, part in zip(fakes, parts, strict=True):
            rows = materialize(part, exact=False)
            torch.testing.assert_close(rows, materialize(fake, exact=False)[start : start + length])


def test_a_recurrent_layer_runs_and_trains():
    model, eager = assert_as_eager(lambda: nn.LSTM(3, 4, 2))
    x = torch.randn(5, 3)
    for each in model, eager:
        each(x)[0].sum().backward()
    assert torch.equal(model.weight_hh_l1.grad, eager.weight_hh_l1.grad)


def test_classes_attributes_and_hooks_are_kept():
    class Tagged(nn.Parameter):
        pass

    with FakeTensorMode(deferred_init=True):
        model = nn.Linear(2, 2)
        model.bias, model.tables = Tagged(torch.zeros(2)), {"a": [(torch.arange(3), 1)]}
        model.weight.no_decay, model.weight.scale = True, torch.ones(1)
        model.bias.register_hook(lambda grad: grad * 5)
    materialize(model)(torch.ones(2)).sum().backward()
    assert type(model.bias) is Tagged and model.weight.no_decay and model.bias.grad.tolist() == [5, 5]
    assert not is_fake(model.weight.scale)
    assert not is_fake(table := model.tables["a"][0][0]) and table.tolist() == [0, 1, 2]


def test_a_model_built_on_a_gpu_equals_one_built_on_the_cpu():
    torch.manual_seed(0)
    eager = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    torch.manual_seed(0)
    with FakeTensorMode(deferred_init=True):
        model = nn.Sequential(nn.Linear(4, 4, device="cuda"), nn.Linear(4, 4).cuda(1))
    torch.testing.assert_close(materialize(model, "cpu").state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_another_device_keeps_ties_and_layouts():
    with FakeTensorMode(deferred_init=True):
        model = ties_and_views().half()
    row = materialize(model, "meta")[1].row
    assert row.is_meta and not is_fake(row) and row.dtype is torch.half and model[3].weight is model[0].weight


def test_a_gpus_own_seed_counts():
    def weight(seed):
        with FakeTensorMode(deferred_init=True):
            torch.manual_seed(0)
            torch.cuda.manual_seed(seed)
            return materialize(torch.randn(9, device="cuda"), "cpu")

    assert torch.equal(weight(1), weight(1)) and not torch.equal(weight(1), weight(2))


def test_two_modes_and_later_real_draws_do_not_repeat_each_other():
    fakes = []
    for _ in range(2):
        with FakeTensorMode(deferred_init=True):
            fakes.append(torch.rand(8))
    assert torch.cat([torch.rand(8), *map(materialize, fakes)]).unique().numel() == 24


def test_a_real_generator_ends_where_eager_leaves_it():
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    with FakeTensorMode(deferred_init=True):
        fake = torch.randn(33, generator=ours)
    assert torch.equal(materialize(fake), torch.randn(33, generator=theirs))
    assert torch.equal(ours.get_state(), theirs.get_state())


def test_initialising_after_the_mode_has_exited():
    with FakeTensorMode(deferred_init=True):
        model = nn.Linear(9, 9)
    eager = nn.Linear(9, 9)
    for each in model, eager:
        torch.manual_seed(1)
        each.reset_parameters()
        nn.init.trunc_normal_(each.weight, a=-1, b=1)
    torch.testing.assert_close(materialize(model).state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_a_literal_too_large_to_be_a_known_value(monkeypatch):
    monkeypatch.setattr("torch_fake.engine.parts.values.MAX_ELEMENTS", 4)
    assert_as_eager(lambda: nn.Embedding.from_pretrained(torch.tensor([[1.0, 2, 3], [4, 5, 6]])))


def test_a_custom_operator_that_draws():
    @torch.library.custom_op("deferred_tests::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x + torch.rand_like(x)

    noisy.register_fake(torch.empty_like)
    assert_as_eager(lambda: holder(a=noisy(torch.rand(5)), b=torch.rand(5)))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_transformers(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=32)
    model, eager = assert_as_eager(lambda: transformers.AutoModelForCausalLM.from_config(config).eval())
    tokens = torch.arange(6)[None]
    assert torch.equal(model(tokens).logits, eager(tokens).logits)
