"""The dry run's view of the file system: it reads the real files, and whatever it changes goes to a scratch folder."""

from torch_fake.runner.files import commands, native, python_calls  # noqa: F401
from torch_fake.runner.files.overlay import Allowed, Overlay
from torch_fake.runner.files.redirection import using
from torch_fake.runner.files.scratch import scratch_folder

__all__ = ["Allowed", "Overlay", "scratch_folder", "using"]
