"""Parts and shards of models that are too large to make whole, and what is refused."""

import sys

import pytest
import torch
import torch.distributed as dist
from capped import within_caps
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torch_fake import (
    DataDependentOutputException,
    FakeTensorMode,
    UnsupportedFakeTensorException,
    as_rank,
    is_fake,
    materialize,
)


def deferred(**options):
    return FakeTensorMode(deferred_init=True, **options)


def after_a_huge_layer(*layers):
    return nn.Sequential(nn.Linear(2**20, 2**20), *(make() for make in layers))


def test_parts_have_their_distributions_and_are_independent():
    with deferred():
        model = after_a_huge_layer(*[lambda: nn.Linear(400, 400)] * 4)
        nn.init.trunc_normal_(model[3].weight, std=1, a=-1, b=1)
        nn.init.orthogonal_(model[4].weight)
    first, second, truncated, orthogonal = (materialize(layer).weight.detach() for layer in model[1:])
    assert is_fake(model[0].weight)
    assert first.abs().max() <= 0.05 and first.std() == pytest.approx(0.05 / 3**0.5, rel=0.01)
    assert torch.corrcoef(torch.cat([first, second])).fill_diagonal_(0).abs().max() < 0.3
    assert truncated.abs().max() <= 1 and truncated.std() == pytest.approx(0.5396, rel=0.01)
    torch.testing.assert_close(orthogonal @ orthogonal.T, torch.eye(400))


def test_ties_and_copies_hold_across_calls():
    with deferred():
        model = after_a_huge_layer(*[lambda: nn.Linear(4, 4)] * 3)
        model[2].weight, model[2].bias = model[1].weight, nn.Parameter(model[1].weight.data[0])
        model[3].weight.data.copy_(model[1].weight)
    one, two, three = map(materialize, model[1:])
    assert two.weight is one.weight and two.bias.data_ptr() == one.weight.data_ptr()
    assert torch.equal(three.weight, one.weight) and three.weight.data_ptr() != one.weight.data_ptr()


def test_a_tensor_follows_later_writes():
    with deferred():
        fake = torch.rand(4)
    before = materialize(fake)
    assert torch.equal(materialize(fake.add_(1)), before + 1) and is_fake(fake)


def test_a_late_part_is_exact_on_request(monkeypatch):
    monkeypatch.setattr("torch_fake.deferred.exactness._ALL_DRAWS", (1000, 8))

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(420, 420), nn.Linear(3, 3))

    eager = build()[1].weight
    for exact in True, None:
        with deferred():
            model = build()
        assert torch.equal(materialize(model[1], exact=exact).weight, eager) is bool(exact)


def test_rows_of_a_huge_tensor_take_only_their_memory():
    with deferred():
        rows = (torch.randn(2**20, 2**18) * 0.02).to(torch.bfloat16)[5000:5008]
        constant = (torch.ones(2**20, 2**18) * 3)[77]

    def check():
        assert materialize(constant).unique().tolist() == [3]
        assert materialize(rows).float().std() == pytest.approx(0.02, rel=0.01)

    within_caps(check, mebibytes=128)


def sharded(rank, ranks, features, *, init=None, mesh_shape=None):
    torch.manual_seed(0)
    with as_rank(rank, nproc_per_node=1, nnodes=ranks), deferred():
        dist.init_process_group("nccl")
        names = ("replicate", "shard") if mesh_shape else None
        mesh = init_device_mesh("cuda", mesh_shape or (ranks,), mesh_dim_names=names)
        model = fully_shard(nn.Linear(*features), mesh=mesh)
        if init is not None:
            init(model.weight)
    return model


def shard(*args, exact=None, **options):
    weight = materialize(sharded(*args, **options), "cpu", exact=exact).weight
    assert isinstance(weight, nn.Parameter) and weight.requires_grad and not is_fake(weight)
    return weight.to_local().detach()


def test_uneven_shards_of_a_small_model_are_eagers():
    torch.manual_seed(0)
    eager = nn.Linear(6, 5).weight
    assert torch.equal(torch.cat([shard(rank, 4, (6, 5)) for rank in range(3)]), eager)
    assert shard(3, 4, (6, 5)).numel() == 0


def test_shards_do_not_depend_on_the_number_of_ranks():
    halves, thirds = ([shard(rank, n, (500, 601), exact=False) for rank in range(n)] for n in (2, 3))
    assert torch.equal(torch.cat(halves), torch.cat(thirds)) and len(torch.cat(halves).unique(dim=0)) == 601


@pytest.mark.parametrize("init", [nn.init.normal_, nn.init.trunc_normal_, lambda w: w.data.copy_(torch.rand_like(w))])
def test_draws_after_sharding_differ_between_shards_and_not_between_replicas(init):
    first, second, replica = (shard(rank, 4, (40, 40), init=init, mesh_shape=(2, 2)) for rank in range(3))
    assert torch.equal(first, replica) and (first == second).sum() == 0 and first.std() > 0.25


def test_shards_drawn_after_the_mode_has_exited_differ():
    def drawn(rank):
        model = sharded(rank, 2, (8, 8))
        nn.init.normal_(model.weight._local_tensor.data)
        return materialize(model, "cpu").weight.to_local()

    assert (drawn(0) == drawn(1)).sum() == 0


def test_a_shard_of_a_huge_layer_takes_only_its_memory():
    model = sharded(700, 1024, (2**15, 2**17))  # 16 GiB, and 16 MiB for each rank

    def check():
        local = materialize(model, "cpu").weight.to_local()
        assert local.shape == (128, 2**15) and local.std().item() == pytest.approx((3 * 2**15) ** -0.5, rel=0.01)

    within_caps(check, mebibytes=128)


def test_shards_train_in_a_real_process_group(monkeypatch):
    def gradient(model):
        model(torch.ones(2, 6)).square().sum().backward()
        return model[0].weight.grad.to_local()

    def build():
        torch.manual_seed(0)
        return fully_shard(nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 3)), mesh=mesh)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        with deferred():
            model = build()
        assert torch.equal(gradient(materialize(model)), gradient(build()))
    finally:
        dist.destroy_process_group()


def from_another_rank(mode):
    with as_rank(1, nproc_per_node=2):
        dist.init_process_group("gloo")
        dist.broadcast(weight := torch.rand(3), 0)
    return weight


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda mode: mode.from_tensor(REAL) * 2, "unknown values, from from_tensor"),
        (from_another_rank, "from another rank, by broadcast"),
        (lambda mode: torch.rand(3, device="meta"), "meta device"),
        (lambda mode: torch.eye(3).to_sparse(), "sparse"),
        (lambda mode: torch.normal(0, torch.rand(3) - 2), r"aten.normal\(float32\[3\]\) at .*test_parts.py:\d+ fails"),
    ],
)
def test_refusals_name_the_tensor_and_change_nothing(make, reason):
    with deferred() as mode:
        model = nn.Sequential(nn.Linear(2, 2))
        model[0].register_buffer("odd", make(mode))
    with pytest.raises(UnsupportedFakeTensorException, match=f"cannot materialize 0.odd: .*{reason}"):
        materialize(model)
    assert is_fake(model[0].weight)


REAL = torch.ones(3)


def test_unknown_values_that_are_overwritten_do_not_matter():
    with deferred() as mode:
        fake = mode.from_tensor(REAL).fill_(2)
    assert materialize(fake).tolist() == [2, 2, 2]


def test_uninitialised_memory_is_not_read():
    with deferred(), pytest.raises(DataDependentOutputException):
        (partly := torch.empty(3))[:2].normal_()
        (partly + torch.rand(3)).tolist()


def test_wrong_uses():
    with FakeTensorMode():
        unrecorded = torch.ones(2)
    with pytest.raises(UnsupportedFakeTensorException, match="deferred_init=True"):
        materialize(unrecorded)
    with pytest.raises(TypeError, match="a module or a tensor"):
        materialize([REAL])
    with pytest.raises(ValueError, match="cannot be combined"):
        deferred(propagate_real_tensors=True)
    assert materialize(REAL) is REAL


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_that_is_not_there():
    with deferred():
        fake = torch.ones(2, device="cuda")
    with pytest.raises(UnsupportedFakeTensorException, match='device="cpu"'):
        materialize(fake)
