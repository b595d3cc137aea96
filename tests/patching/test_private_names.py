import runpy
from pathlib import Path

import pytest

main = runpy.run_path(str(Path(__file__).parents[2] / ".ci" / "private_names.py"))["main"]

PRIVATE = [
    "import torch._dynamo",
    "from torch import _C",
    "from torch.utils._pytree import tree_map",
    "import torch as t\nt.cuda._lazy_init()",
    "from torch import Tensor\nTensor._make_subclass",
    "import torch\ncuda = torch.cuda\ncuda._sleep(1)",
    "import torch\ngetattr(torch, '_C')",
    "import importlib\nimportlib.import_module('torch._dynamo')",
    "import sys\nsys.modules['torch']._C",
]
PUBLIC = [
    "import torch\ntorch.__version__",
    "import torch\naten = torch.ops.aten\naten._to_copy, torch.ops._c10d_functional",
    "patch('torch._C', '_cuda_init')",
    "import sys\nsys._getframe()",
    "from torch_fake._torch.cuda import below",
]


@pytest.mark.parametrize("source", PRIVATE + PUBLIC)
def test_only_private_names_fail(tmp_path, capsys, source):
    (path := tmp_path / "module.py").write_text(source)
    assert main([str(tmp_path)]) == (source in PRIVATE)
    assert (f"{path}:{len(source.splitlines())}: torch." in capsys.readouterr().out) == (source in PRIVATE)


def test_they_are_allowed_in_their_folder(tmp_path):
    (tmp_path / "_torch").mkdir()
    (tmp_path / "_torch" / "module.py").write_text(PRIVATE[0])
    assert main([str(tmp_path)]) == 0
