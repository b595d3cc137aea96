"""Hugging Face Tokenizers: its files under the Python overlay."""

from __future__ import annotations

from torch_fake.patching.versions import Support
from torch_fake.sandbox.overlay.native import reads, redirect_path, updates, writes

SUPPORT = Support("tokenizers", oldest="0.22", tested="0.23")

redirect_path("tokenizers:Tokenizer", "save", 1, "path", writes)
redirect_path("tokenizers:Tokenizer", "from_file", 0, "path", reads)
redirect_path("tokenizers.models:Model", "save", 1, "folder", updates)
