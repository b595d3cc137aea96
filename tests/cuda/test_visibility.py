import os
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_fake import FakeTensorMode
from torch_fake.cuda.visibility import uuid_of, visible_cards

ENTRIES = st.sampled_from(["0", "1", "2", "3", " 2", "+1", "01", "-1", "", "a", "3gpu", "NoDevFiles"])


@given(st.lists(ENTRIES, max_size=5).map(",".join))
def test_the_list_is_read_as_torch_reads_it(setting):
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=setting):
        assert visible_cards(setting, 4) == torch.cuda._parse_visible_devices()


def test_the_list_stops_at_a_card_that_is_not_there():
    assert visible_cards("1,4,0", 4) == [1]


def test_cards_are_named_by_any_unique_start_of_their_uuids():
    assert visible_cards(f"GPU-{uuid_of(2)},GPU-{str(uuid_of(0))[:8]},GPU-,GPU-{uuid_of(1)}", 4) == [2, 0]


def test_a_mode_in_the_library_has_the_gpus_that_it_was_given(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with FakeTensorMode(gpu_count=2):
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        assert torch.cuda.device_count() == 2
