"""Run a function in a forked child that the system stops if it takes too much memory or time."""

import os
import sys
import traceback
from pathlib import Path

import pytest


def within_caps(function, *, mebibytes=256, cpu_seconds=10):
    """Fails unless `function` returns within this much added address space and CPU time. Its effects are lost."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's limits on address space")
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            _set_caps(mebibytes, cpu_seconds)
            function()
            os._exit(0)
        except BaseException:
            os.write(writer, traceback.format_exc()[-8000:].encode())
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader) as pipe:
        failure = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code == 0, failure or f"the child was stopped by signal {-code}"


def _set_caps(mebibytes, cpu_seconds):
    import resource

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (mebibytes << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds,) * 2)
