import io
import random
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, get_worker_info

import torch_fake

np = pytest.importorskip("numpy")
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Augmented(Dataset):
    calls = 0

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.calls += 1
        draws = [random.randrange(99), np.random.randint(99), torch.randint(99, ()).item()]
        return torch.tensor([index, self.calls, self.offset, get_worker_info().id, *draws])


class Uneven(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(100 * info.id, 100 * info.id + 7 - 3 * info.id))


class Shuffled(IterableDataset):
    """Each worker shuffles alike and takes its share. It refers to itself, and closes its file when it is freed."""

    def __init__(self):
        self.names, self.rows, self.draws = list(range(8)), np.arange(8), np.random.default_rng(0)
        self.root, self.file = self, io.StringIO("7")

    def __iter__(self):
        random.Random(0).shuffle(self.names)
        self.draws.shuffle(self.rows)
        self.root = None
        for at in range(get_worker_info().id, 8, 2):
            yield torch.tensor([self.names[at], self.rows[at], int(self.file.getvalue())])

    def __del__(self):
        self.file.close()


def set_offset(number):
    get_worker_info().dataset.dataset.offset = 10 * number


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Subset(Augmented(), range(11)), 2, True, num_workers=3, worker_init_fn=set_offset),
        lambda: DataLoader(
            Subset(Augmented(), range(9)), 2, True, num_workers=2, worker_init_fn=set_offset, persistent_workers=True
        ),
        lambda: DataLoader(Uneven(), 2, num_workers=3),
        lambda: DataLoader(Shuffled(), 2, num_workers=2),
        lambda: DataLoader(Uneven(), 2, num_workers=2, drop_last=True),
    ],
)
def test_workers_give_the_batches_of_real_workers(make):
    def two_epochs():
        torch.manual_seed(0)
        random.seed(0)
        loader = make()
        return [batch.tolist() for _ in range(2) for batch in loader], random.random(), get_worker_info()

    expected = two_epochs()
    with torch_fake.FakeTensorMode():
        assert two_epochs() == expected


def test_batches_of_unknown_data_are_pinned_fakes(mode):
    loader = DataLoader(TensorDataset(torch.randn(6, 1 << 28)), 4, True, num_workers=2, pin_memory=True)
    assert [(batch.shape[0], batch.is_pinned()) for (batch,) in loader] == [(4, True), (2, True)]


def test_other_threads_do_not_see_the_worker(mode):
    def look(batch):
        seen = []
        thread = threading.Thread(target=lambda: seen.append(get_worker_info()))
        thread.start()
        thread.join()
        return seen[0], get_worker_info().id

    assert list(DataLoader([0], num_workers=1, collate_fn=look)) == [(None, 0)]


def test_large_datasets_in_memory_keep_their_values(run):
    source = """
    import numpy as np, torch
    pixels = np.zeros((30000, 28, 28), np.uint8)
    pixels[-1] = 7
    for images in (torch.from_numpy(pixels), torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(-1, 28, 28)):
        print(images[-1].numpy().sum(), images.numpy().shape)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images.float() / 255), 8, shuffle=True)
        print(next(iter(loader))[0].cuda().shape)
    """
    assert run(source).out == "5488 (30000, 28, 28)\ntorch.Size([8, 28, 28])\n" * 2


def test_tokenizers_feed_the_model_and_decode_its_unknown_output(run):
    pytest.importorskip("transformers")
    source = """
    import tokenizers, torch, transformers
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "a": 1, "b": 2}, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad").save_pretrained("words")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained("words")
    batch = tokenizer(["a b a", "b"], padding=True, return_tensors="pt").to("cuda")
    print(batch.attention_mask.sum().item(), tokenizer.batch_decode(batch.input_ids, skip_special_tokens=True))
    guesses = torch.nn.Embedding(3, 3).cuda()(batch.input_ids).argmax(-1)
    print(tokenizer.batch_decode(guesses), tokenizer.decode(guesses[0]), tokenizer.decode(guesses[0, 0]))
    """
    assert run(source).out == "4 ['a b a', 'b']\n['?', '?'] ? ?\n"


def test_images_go_through_transforms_and_samples_are_saved(run):
    pytest.importorskip("torchvision")
    from PIL import Image

    Path("images/cat").mkdir(parents=True)
    Image.new("RGB", (20, 12), (255, 0, 51)).save("images/cat/1.png")
    source = """
    import torch, torchvision
    from torchvision.transforms import v2
    steps = [v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    for loader in (torchvision.datasets.folder.default_loader, torchvision.io.decode_image):
        images = torchvision.datasets.ImageFolder("images", v2.Compose([v2.ToImage(), *steps]), loader=loader)
        batch, labels = next(iter(torch.utils.data.DataLoader(images, num_workers=1)))
        print(batch.shape, [round(each, 2) for each in batch.cuda().mean((0, 2, 3)).tolist()])
    torchvision.utils.save_image(torch.randn(4, 3, 8, 8, device="cuda"), "samples.png", normalize=True)
    print(v2.ToImage()(v2.ToPILImage()(torch.rand(3, 8, 8))).sum().item())
    """
    ran = run(source)
    assert ran.out == "torch.Size([1, 3, 8, 8]) [1.0, 0.0, 0.2]\n" * 2 + "?\n"
    assert "unknown data is black" in ran.err
