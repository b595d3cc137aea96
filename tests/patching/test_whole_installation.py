"""The real patches, in a process of their own."""

import json
import subprocess
import sys

import pytest

_PROGRAM = """
import contextlib, io, json, pkgutil, importlib, sys
import torch, torch_fake
from torch_fake.cli import main
from torch_fake.patching import patch, registry, ways

def of_modes():
    with torch_fake.FakeTensorMode():
        return [each for each in registry.declared() if not each.scope.needs_run]

def doctor(*options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["doctor", *options]), output.getvalue()

torch_fake.FakeTensorMode()
declared = [each for each in registry.declared() if each.name and (not each.module or each.module in sys.modules)]
permanent = [site[:2] for each in declared if each.way is ways.once and (site := each.site())]
sites = [site for each in declared if (site := each.site()) and site[:2] not in permanent]
def state():
    return [(type(site.owner), id(vars(site.owner).get(site.name))) for site in sites], [*map(id, sys.meta_path)]
before = state()
first = of_modes()
with torch_fake.FakeTensorMode():
    inside = state()
facts = {"changed": inside != before, "restored": state() == before}

modules = set(sys.modules)
for each in pkgutil.walk_packages(torch_fake.__path__, "torch_fake."):
    if "__main__" not in each.name and ".libraries." not in each.name:
        importlib.import_module(each.name)
with torch_fake.FakeTensorMode() as mode:
    torch.empty(mode.symint("n", 1), device="cuda").relu()
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
torch_fake.compile(lambda x: x + 1)(torch.ones(2))
# A module that was imported meanwhile may have brought patches of its own.
facts["new"] = [each.target for each in of_modes() if each not in first and (each.module or "torch") in modules]

facts["healthy"] = doctor("--patches")
facts["unexplained"] = [each.target for each in registry.declared() if len(each.why.split()) < 3]
patch("torch", "renamed_function", why="the test needs it")(len)
facts["broken"] = doctor()
print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def facts():
    finished = subprocess.run([sys.executable, "-c", _PROGRAM], capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def test_everything_is_as_before_after_the_last_mode(facts):
    assert facts["changed"] and facts["restored"]


def test_what_a_mode_patches_does_not_depend_on_what_ran_before(facts):
    assert facts["new"] == []


def test_no_target_is_missing(facts):
    status, output = facts["healthy"]
    assert status == 0 and "Missing: none" in output, output[output.index("Missing") :]


def test_the_patches_of_runs_and_libraries_have_reasons_too(facts):
    assert facts["unexplained"] == []


def test_doctor_lists_versions_patches_and_the_guard(facts):
    output = facts["healthy"][1]
    rows = {words[0]: " ".join(words[1:]) for line in reversed(output.splitlines()) if (words := line.split())}
    assert rows["Python"].startswith(sys.version.split()[0]) and "tested" in rows["torch"]
    assert rows["torch.cuda.device_count"] == "any mode it would count the real GPUs"
    assert "Files and network: " in output and "cannot start" not in output


def test_doctor_fails_for_a_missing_target(facts):
    status, output = facts["broken"]
    assert status == 1
    assert output.split("Missing: 1\n")[1].split()[:2] == ["torch.renamed_function", "missing"]
