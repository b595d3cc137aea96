import gzip

import ijson
import pytest

from torch_fake.cuda.presets import PRESETS, find_preset


@pytest.mark.parametrize(
    ("spelling", "key"),
    [
        ("A100", "a100"),
        ("a100_80GB", "a100"),
        ("A100 40G", "a100-40gb"),
        ("a100-40", "a100-40gb"),
        ("4090", "rtx4090"),
        ("RTX 3090", "rtx3090"),
        (" nvidia-l4 ", "l4"),
        ("L40S", "l40s"),
    ],
)
def test_spellings(spelling, key):
    assert find_preset(spelling).key == key


@pytest.mark.parametrize("name", ["", "a10", "l40", "h100-pcie", "v100-16gb", "rtx"])
def test_another_card_is_refused_with_the_known_ones(name):
    with pytest.raises(ValueError, match=r"t4, v100.*b200"):
        find_preset(name)


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_figures_agree_with_each_other(preset):
    assert find_preset(preset.name) is find_preset(preset.key) is preset
    assert preset in {preset}
    double_data_rate = 2 * preset.memory_clock_rate * 1000 * preset.memory_bus_width / 8
    assert preset.memory_bandwidth == pytest.approx(double_data_rate, rel=0.01)
    lanes = 64 if preset.capability <= (8, 0) else 128
    multiply_adds = preset.multi_processor_count * lanes * preset.clock_rate * 1000
    assert preset.peak_flops["float32"] == pytest.approx(2 * multiply_adds, rel=0.01)
    assert ("bfloat16" in preset.peak_flops) == ("tf32" in preset.peak_flops) == (preset.major >= 8)
    assert ("float8" in preset.peak_flops) == (preset.capability >= (8, 9))


@pytest.mark.parametrize(
    ("key", "trace"),
    [
        ("a100", "a100_cuda_graphs_nccl"),
        ("a100-40gb", "a100_event_sync"),
        ("h100", "h100_bert_small_bf16"),
        ("b200", "b200_eager"),
    ],
)
def test_figures_agree_with_real_cards(shared, key, trace):
    with gzip.open(shared / "traces" / f"{trace}.json.gz") as file:
        card = next(ijson.items(file, "deviceProperties.item"))
    preset = PRESETS[key]
    assert preset.total_memory == card["totalGlobalMem"]
    assert preset.capability == (card["computeMajor"], card["computeMinor"])
    assert preset.multi_processor_count == card["numSms"]
    assert preset.shared_memory_per_multiprocessor == card["sharedMemPerMultiprocessor"]
    assert preset.shared_memory_per_block_optin == card["sharedMemPerBlockOptin"]
