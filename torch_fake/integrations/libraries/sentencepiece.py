"""SentencePiece: its model files under the Python overlay."""

from __future__ import annotations

from torch_fake.patching.versions import Support
from torch_fake.sandbox.overlay.native import reads, redirect_path

SUPPORT = Support("sentencepiece", oldest="0.2", tested="0.2")

redirect_path("sentencepiece:SentencePieceProcessor", "LoadFromFile", 1, "arg", reads)
