"""The planner takes a configuration, with no command line."""

from dataclasses import replace

from torch_fake.planner.configuration import Configuration
from torch_fake.planner.sources import open_source
from torch_fake.planner.trials import run_trial


def test_a_configuration_gives_a_report(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(128, 128)\n")
    setup = Configuration(f"{tmp_path / 'net.py'}:build", train=False, batch=2, context_bytes=1 << 20)
    source = open_source(setup)
    small, large = (run_trial(source, replace(setup, batch=batch)).report.devices[0] for batch in (2, 4))
    assert small.context_bytes == 1 << 20
    assert large.peak_allocated_bytes - small.peak_allocated_bytes == 2 * 2 * 128 * 4  # two more rows, in and out
