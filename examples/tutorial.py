"""The language model of docs/tutorial.md. As it stands, it runs out of memory on a 24 GB card."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HEADS, LAYERS, SEQUENCE = 32_000, 1024, 16, 16, 1024

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--checkpointing", action="store_true", help="recompute each block in backward")
args = parser.parse_args()


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(SEQUENCE, device=x.device)
        for block in self.blocks:
            if args.checkpointing:
                x = checkpoint(block, x, mask, is_causal=True, use_reentrant=False)
            else:
                x = block(x, mask, is_causal=True)
        return self.head(x)


model = LanguageModel().cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(10_000):
    tokens = torch.randint(VOCABULARY, (args.batch, SEQUENCE + 1), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    print(f"step {step}: loss {loss.item():.3f}")
    optimizer.step()
    optimizer.zero_grad()
