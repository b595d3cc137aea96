import gzip
import io
import pickle
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from torch_fake import DataDependentOutputException, FakeTensor, FakeTensorError, FakeTensorMode
from torch_fake.engine import pickling

LEGACY = {"_use_new_zipfile_serialization": False}
CUDA = [torch.device("cuda", index) for index in range(4)]


def layout(tensor):
    bits = tensor.is_conj(), tensor.requires_grad, isinstance(tensor, nn.Parameter), getattr(tensor, "note", None)
    place = tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, *place, *bits


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


def varied():
    base, weight = torch.randn(4, 6), nn.Parameter(torch.randn(3, 2, dtype=torch.half), requires_grad=False)
    weight.note = {"kind": "frozen"}
    return {
        "base": base, "view": base[1:, ::2].t(), "weight": weight, "tied": weight, "empty": torch.empty(0, 3),
        "conj": torch.randn(3, dtype=torch.cfloat).conj(), "result": torch.randn(2, requires_grad=True) * 2,
        "fp8": torch.empty(5, dtype=torch.float8_e4m3fn), "expanded": torch.randn(3).expand(2, 3),
        "meta": torch.empty(2, 3, device="meta"),
    }  # fmt: skip


def check_varied(loaded, expected):
    assert all(isinstance(tensor, FakeTensor) for tensor in loaded.values())
    assert {name: layout(tensor) for name, tensor in loaded.items()} == expected
    assert loaded["tied"] is loaded["weight"]
    assert loaded["view"].untyped_storage() is loaded["base"].untyped_storage()
    assert loaded["conj"].resolve_conj() is not loaded["conj"]


@pytest.fixture(scope="module")
def real_layouts():
    return {name: layout(tensor) for name, tensor in torch.load(saved(varied())).items()}


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda value: pickle.loads(pickle.dumps(value)),
        lambda value: torch.load(saved(value)),
        lambda value: torch.load(saved(value, **LEGACY), weights_only=False),
    ],
)
def test_fakes_round_trip_as_real_tensors_do(real_layouts, round_trip):
    with FakeTensorMode():
        check_varied(round_trip(varied()), real_layouts)


@pytest.mark.parametrize(
    ("saving", "loading"),
    [({}, {}), ({}, {"mmap": True}), ({}, {"weights_only": False}), (LEGACY, {"weights_only": False})],
)
def test_a_real_checkpoint_loads_as_fakes(real_layouts, tmp_path, saving, loading):
    tensors = varied()
    if saving:  # torch itself cannot load this dtype from the legacy format
        del tensors["fp8"]
    torch.save(tensors, tmp_path / "real.pt", **saving)
    with FakeTensorMode():
        loaded = torch.load(tmp_path / "real.pt", **loading)
        check_varied(loaded, {name: real_layouts[name] for name in tensors})
        assert loaded["base"].constant is None


@given(
    st.lists(st.integers(-99, 99), max_size=9), st.sampled_from([torch.int64, torch.int8, torch.bfloat16, torch.bool])
)
def test_known_values_survive(numbers, dtype):
    def program():
        return [torch.tensor(numbers, dtype=dtype).flip(0)[1:], torch.full((len(numbers),), 3, dtype=dtype)]

    with FakeTensorMode():
        values = [tensor.tolist() for tensor in torch.load(saved(program()))]
    assert values == [tensor.tolist() for tensor in program()]


def test_nothing_large_is_written(mode):
    file = saved([torch.randn(1 << 36, device="cuda"), torch.full((1 << 36,), 2.0, device="cuda")])
    assert len(file.getvalue()) < 4096
    weights, twos = torch.load(file)
    assert weights.constant is None
    assert twos[12345].item() == 2


@pytest.mark.parametrize(
    ("map_location", "expected"),
    [
        (None, ["cpu", "cuda:1"]),
        ("cpu", ["cpu", "cpu"]),
        ("meta", ["meta", "meta"]),
        (CUDA[2], ["cuda:2", "cuda:2"]),
        ("cuda", ["cuda:0", "cuda:0"]),
        ({"cuda:1": "cuda:3"}, ["cpu", "cuda:3"]),
        (lambda storage, location: storage, ["cpu", "cpu"]),
        (lambda storage, location: storage.cuda(2), ["cuda:2", "cuda:2"]),
    ],
)
def test_map_location(monkeypatch, map_location, expected):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1" if len(storage) > 16 else "cpu")
        real = saved([torch.arange(2), torch.arange(3)])
    with FakeTensorMode():
        for file in real, saved([torch.arange(2), torch.arange(3, device="cuda:1")]):
            loaded = torch.load(file, map_location=map_location)
            assert [str(tensor.device) for tensor in loaded] == expected
            assert map_location == "meta" or loaded[1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_training_resumes_from_a_real_checkpoint(options):
    def train(checkpoint=None):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        optimizer = torch.optim.AdamW(model.parameters())
        if checkpoint:
            model.load_state_dict(checkpoint["model"])
            optimizer.load_state_dict(checkpoint["optimizer"])
            torch.set_rng_state(checkpoint["rng"])
        model(torch.randn(5, 3)).sum().backward()
        optimizer.step()
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}

    file = saved(train(), **options)
    with FakeTensorMode():
        second = train(torch.load(file, weights_only=not options))
        third = train(torch.load(saved(second)))
        assert third["optimizer"]["state"][0]["step"].item() == 3
        assert third["model"]["1.num_batches_tracked"].item() == 3


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_tensors(kind):
    real = saved(torch.eye(3).to_sparse(layout=kind))
    with FakeTensorMode():
        for loaded in (first := torch.load(real)), torch.load(saved(first)):
            assert isinstance(loaded, FakeTensor) and (loaded.layout, loaded.shape, loaded._nnz()) == (kind, (3, 3), 3)


class Image(torch.Tensor):
    pass


def test_a_subclass_keeps_its_class(mode):
    loaded = pickle.loads(pickle.dumps(torch.ones(2).as_subclass(Image)))
    assert isinstance(loaded, Image) and mode.is_our_fake(loaded)


def test_whole_modules():
    real = saved(nn.Linear(2, 3), **LEGACY), pickle.dumps(nn.Linear(2, 3))
    with FakeTensorMode():
        fake = pickle.loads(pickle.dumps(nn.Linear(2, 3)))
        for layer in torch.load(real[0], weights_only=False), pickle.loads(real[1]), fake:
            assert isinstance(layer.weight, nn.Parameter) and layer(torch.ones(2)).shape == (3,)


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_a_data_set_is_read_only_where_it_is_used(tmp_path, options):
    path, count = tmp_path / "tokens.pt", (1 << 24) + 100
    torch.save(torch.arange(256, dtype=torch.uint8).repeat(count // 256 + 1), path, **options)
    with FakeTensorMode():
        tokens = torch.load(path, weights_only=False)
        assert tokens._contents.value.data is None
        assert (tokens[(1 << 24) + 1 :][:3].long().cuda() + 1).tolist() == [2, 3, 4]
        path.write_bytes(b"something else")
        with pytest.raises(DataDependentOutputException):
            tokens[5].item()


def test_compressed_checkpoints(tmp_path):
    original = saved(torch.arange(1 << 18))
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    (tmp_path / "a.gz").write_bytes(gzip.compress(original.getvalue(), 1))
    with FakeTensorMode(), gzip.open(tmp_path / "a.gz") as unzipped:
        assert [torch.load(file)[-1].item() for file in (tmp_path / "a.pt", unzipped)] == [(1 << 18) - 1] * 2


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_fakes_never_replace_a_real_file(tmp_path, options):
    path = tmp_path / "model.pt"
    torch.save(torch.ones(3), path)
    before = path.read_bytes()
    with FakeTensorMode():
        state = {"epoch": 1, "model": nn.Linear(2, 2).state_dict()}
        with pytest.raises(FakeTensorError, match="would destroy a real file"):
            torch.save(state, path, **options)
    with pytest.raises(FakeTensorError, match="would destroy a real file"):
        torch.save(state, path, **options)
    assert path.read_bytes() == before
    torch.save(torch.zeros(2), path, **options)
    assert torch.load(path, weights_only=False).tolist() == [0, 0]


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_fakes_replace_empty_files_and_fakes(mode, tmp_path, options):
    path = tmp_path / "model.pt"
    path.touch()
    for size in 2, 3:
        torch.save(torch.randn(size), path, **options)
    assert torch.load(path, weights_only=False).shape == (3,)


def test_saved_fakes_do_not_load_outside_a_mode():
    with FakeTensorMode():
        data = saved(torch.randn(2)).getvalue()
    with pytest.raises(pickle.UnpicklingError, match="loads_only_inside_a_FakeTensorMode"):
        torch.load(io.BytesIO(data))
    with pytest.raises(FakeTensorError, match="hold no weights"):
        torch.load(io.BytesIO(data), weights_only=False)


def test_another_format_version_is_refused(mode, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(pickling, "FORMAT_VERSION", 99)
        data = pickle.dumps(torch.ones(2))
    with pytest.raises(FakeTensorError, match="saved in format 99"):
        pickle.loads(data)


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_typed_storage_cannot_be_saved(mode):
    with pytest.raises(FakeTensorError, match="typed storage"):
        saved(torch.ones(2).storage())


def test_weights_only_still_refuses_unknown_classes(mode):
    with pytest.raises(pickle.UnpicklingError, match="Linear"):
        torch.load(saved(nn.Linear(2, 2)))


def test_bad_files_are_named(tmp_path):
    whole, legacy = (saved(torch.ones(999), **options).getvalue() for options in ({}, LEGACY))
    with zipfile.ZipFile(other := io.BytesIO(), "w") as archive:
        archive.writestr("notes.txt", "hello")
    cases = [
        (b"", "empty"), (whole[:2000], "truncated"), (legacy[:-9], "truncated"), (legacy[:200], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"), (b"\n<!DOCTYPE html>", "web page"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"), (pickle.dumps([1]), "a pickle"), (other.getvalue(), "did not write"),
    ]  # fmt: skip
    with FakeTensorMode():
        for data, cause in cases:
            (tmp_path / "bad.pt").write_bytes(data)
            with pytest.raises((RuntimeError, EOFError), match=f"bad.pt is .*{cause}"):
                torch.load(tmp_path / "bad.pt", weights_only=False)


def test_fakes_cross_between_processes(mode):
    context = torch.multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send([torch.randn(2, 3), torch.arange(2)]))
    child.start()
    assert ours.poll(60)
    features, labels = ours.recv()
    child.join()
    assert mode.is_our_fake(features) and (features.shape, labels.tolist()) == ((2, 3), [0, 1])


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_writes_no_made_up_weights(tmp_path):
    def traced():
        return torch.jit.trace(nn.Sequential(nn.Linear(2, 2)), torch.ones(2))

    with FakeTensorMode():
        fake = traced()
    torch.jit.save(real := traced(), tmp_path / "model.pt")
    for target in tmp_path / "model.pt", io.BytesIO():
        with pytest.raises(FakeTensorError, match="fake weights"):
            torch.jit.save(fake, target)
    assert torch.jit.load(tmp_path / "model.pt")(torch.ones(2)).equal(real(torch.ones(2)))
