"""Sizes that depend on unknown data: at their largest, or spread evenly where they count the choices of a router."""

import json
from pathlib import Path

import pytest

pytest.importorskip("numpy")

HEAD = "import numpy as np, torch, torch.nn.functional as F; x = torch.randn(10, 4, device='cuda'); mask = x > 0\n"


def printed(run, setup, expressions):
    source = HEAD + setup + "".join(f"\nprint({each})" for each in expressions)
    ran = run(source, "--trial-seconds", 0, "--json", "r.json")
    return dict(zip(expressions, ran.out.splitlines(), strict=True)), json.loads(Path("r.json").read_text())["unknowns"]


def test_a_number_with_a_range_counts_at_its_largest_as_a_length(run):
    expected = {
        "len(range(mask.sum().item()))": "40",
        "len(range(int(mask.float().sum(0).max()) // 3 + 1))": "4",
        "len(torch.zeros(mask.sum()))": "40",
        "len(x[: mask[:, 0].sum()])": "10",
        "x[:, : x[0].argmax()].shape[1]": "3",
        "len([0] * (2 * x.count_nonzero(1) - 1).tolist()[0])": "7",
        "len(x.repeat_interleave(x[:, 0].exp().clamp(max=5).round().long(), 0))": "50",
        "count_down(mask.sum().item())": "40",
        "mask.sum().item(), int(mask.sum()), mask.sum().item() <= 40": "? ? True",
        "torch.full((), mask.sum().item()).item()": "?",
        "torch.arange(4)[x[0].argmax()].item(), torch.eye(4)[x[0].argmax(), :].tolist()[0]": "? ?",
    }
    setup = "def count_down(n, turns=0):\n    while n > 0: n, turns = n - 1, turns + 1\n    return turns"
    answers, lines = printed(run, setup, expected)
    assert answers == expected and lines[0]["kind"] == "largest" and lines[0]["taken"] == 40


@pytest.mark.parametrize(
    "statement", ["range(int(x.sum()))", "'abcd'[x[0].argmax().item()]", "{1: 2}[mask.sum().item()]"]
)
def test_other_needs_of_a_number_still_stop(run, statement):
    assert "--assume train.py:2=VALUE" in run(HEAD + statement, status=1).err


def test_counts_of_a_routers_choices_are_spread_evenly(run):
    setup = (
        "top = torch.randn(10, 8, device='cuda').topk(2).indices; flat = top.flatten(); rows = torch.randn(20, 3)\n"
        "sizes = lambda counts: [len(each) for each in rows.split(counts)]; hot = F.one_hot(top, 8).permute(2, 1, 0)"
    )
    even = "[3, 3, 3, 3, 2, 2, 2, 2]"
    spellings = [
        "[len(torch.where(top == e)[0]) for e in range(8)]",
        "[len(x[(top == e).any(-1)]) for e in torch.arange(8, device='cuda')]",
        "[len(hot[e].nonzero()) for e in range(8)]",
        "[len(torch.where(hot[e[0]])[0]) for e in (hot.sum((1, 2)) > 0).nonzero()]",
        "[len(flat[flat == e]) for e in flat.unique().tolist()]",
        "[len(each.nonzero()) for each in x.new_zeros(10, 8).scatter_(1, top, 1.0).bool().T]",
        "sizes(flat.bincount(minlength=8).tolist())",
        "sizes(flat.sort().values.float().histc(8, 0, 7).long().tolist())",
        "sizes(flat.new_zeros(8).scatter_add_(0, flat, torch.ones_like(flat)).tolist())",
        "sizes(flat.unique(return_counts=True)[1].tolist())",
        "[len(rows[:n]) for n in flat.bincount().cpu().numpy()]",
        "np.diff([0, *(len(rows[:end]) for end in flat.bincount().cpu().numpy().cumsum(0))]).tolist()",
        "np.diff([0, *(len(rows[:end]) for end in flat.bincount().cumsum(0))]).tolist()",
    ]
    expected = dict.fromkeys(spellings, even) | {
        "[len(x[x.argmax(1) == e]) for e in range(4)]": "[3, 3, 2, 2]",
        "top[0, 0].item(), flat.bincount().tolist()[0], (top == 0).sum().item()": "? ? ?",
    }
    answers, lines = printed(run, setup, expected)
    assert answers == expected and {each["kind"] for each in lines} == {"spread"}


def test_choices_that_meet_known_data_are_no_count(run):
    setup = "labels = torch.arange(10, device='cuda') % 2; hot = F.one_hot(x.argmax(1), 4)"
    answers, lines = printed(run, setup, ["len(x[x.argmax(1) == labels])", "len(x[hot[:, 0] * labels > 0])"])
    assert list(answers.values()) == ["10", "10"] and {each["kind"] for each in lines} == {"largest"}


def test_unknown_positions_in_a_true_array_are_placeholders(run):
    source = "table = np.zeros((10, 4))\nfor row in np.flatnonzero(mask[:, 0].cpu().numpy()): table[row] = 1"
    assert "train.py:3 hands unknown data" in run(HEAD + source, "--trial-seconds", 0).err


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_eager_experts_do_their_real_work(run, family):
    pytest.importorskip("transformers")
    source = f"""
    import torch, transformers
    sizes = dict(hidden_size=64, intermediate_size=96, moe_intermediate_size=96, num_hidden_layers=1, vocab_size=99)
    config = transformers.AutoConfig.for_model("{family}", num_attention_heads=4, num_key_value_heads=4, **sizes)
    config.num_experts_per_tok, config.num_local_experts = 2, 8
    model = transformers.AutoModel.from_config(config, experts_implementation="eager").cuda()
    model.layers[0].mlp(torch.randn(1, 50, 64, device="cuda"))
    """
    run(source, "--trial-seconds", 0, "--json", "r.json")
    router, experts = 2 * 50 * 64 * 8, 2 * (50 * 2) * 3 * 64 * 96
    assert json.loads(Path("r.json").read_text())["total"]["forward_flops"] == router + experts
