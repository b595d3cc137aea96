"""What holds for every file in integrations/libraries."""

import re
import subprocess
import sys
from pathlib import Path

from torch_fake.integrations import libraries
from torch_fake.patching.versions import minor

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "libraries.md"


def test_the_manual_gives_each_librarys_versions():
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) \| ([\d.]+) \| \S", MANUAL.read_text(), re.M)
    supports = {name: libraries.load(name).SUPPORT for name in libraries.NAMES}
    assert sorted(rows) == sorted((name, each.oldest, each.tested) for name, each in supports.items())
    assert all(minor(each.oldest) <= minor(each.tested) for each in supports.values())


def test_each_adapter_loads_without_its_library():
    program = """if True:
        import sys
        from torch_fake.integrations import libraries
        before = set(sys.modules)
        for name in libraries.NAMES: libraries.load(name)
        print(sorted(set(libraries.NAMES) & (set(sys.modules) - before)))"""
    ran = subprocess.run([sys.executable, "-c", f"import torch\n{program}"], capture_output=True, text=True)
    assert ran.stdout == "[]\n", ran.stderr
