import importlib.util
import subprocess
import sys

import pytest

SCRIPT = """
import torch, transformers
ids = torch.ones(2, 65536, dtype=torch.long, device="cuda")
mask = torch.ones_like(ids)
mask[1, 60000:] = 0
for version in 2, 3:
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    options = {"dtype": torch.bfloat16, "attn_implementation": f"flash_attention_{version}"}
    transformers.AutoModel.from_config(config, **options).cuda()(ids, mask).last_hidden_state.sum().backward()
print(torch.cuda.max_memory_allocated() < 2**30)
"""


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_padded_batch_holds_no_square_mask(tmp_path):
    """In a new process, since transformers looks for flash-attn only once."""
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [
        sys.executable,
        "-m",
        "torch_fake",
        "run",
        "--gpu",
        "h100",
        "--scratch",
        tmp_path / "scratch",
        "train.py",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    assert "flash-attn 2" in done.stderr and "flash-attn 3" in done.stderr
