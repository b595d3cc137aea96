"""Trains a Llama with FSDP2. An ordinary torchrun script: nothing in it knows about torch_fake.

On a cluster:  torchrun --nproc-per-node 8 --nnodes 8 ... fsdp2_llama.py --model 70b
On a laptop:   torch-fake run --nproc-per-node 8 --nnodes 8 fsdp2_llama.py --model 70b

With --checkpoint DIR it saves after each step, and starts from the checkpoint if there is one. --restart-after 1 drops
the model after step 1 and resumes, as after a crash.
"""

import argparse
import gc
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint


class Config(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int = 8
    vocabulary: int = 128_256


MODELS = {
    "tiny": Config(layers=2, width=256, hidden=512, heads=8, kv_heads=2, vocabulary=1024),
    "8b": Config(layers=32, width=4096, hidden=14_336, heads=32),
    "70b": Config(layers=80, width=8192, hidden=28_672, heads=64),
    "405b": Config(layers=126, width=16_384, hidden=53_248, heads=128),
}


def rotate(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.head_width = config.width, config.width // config.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, config.kv_heads * self.head_width, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, config.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(config.hidden, width, bias=False)

    def forward(self, x, turns):
        return checkpoint(self.compute, x, turns, use_reentrant=False)

    def compute(self, x, turns):
        normed, projections = self.attention_norm(x), (self.query, self.key, self.value)
        q, k, v = (project(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for project in projections)
        mixed = F.scaled_dot_product_attention(rotate(q, turns), rotate(k, turns), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.head_width = config.width // config.heads
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)

    def forward(self, tokens):
        rates = 500_000 ** -(torch.arange(0, self.head_width, 2, device=tokens.device) / self.head_width)
        angles = torch.outer(torch.arange(tokens.shape[1], device=tokens.device), rates)
        x, turns = self.embedding(tokens), torch.polar(torch.ones_like(angles), angles)
        for block in self.blocks:
            x = block(x, turns)
        return self.head(self.norm(x))


def build(config):
    """Shards the model before it has any memory, so that no rank ever holds all of it."""
    with torch.device("meta"):
        model = Llama(config)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in model.embedding, *model.blocks, model:
        fully_shard(module, mp_policy=policy)
    model.to_empty(device="cuda")
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02) if parameter.dim() > 1 else nn.init.ones_(parameter)
    return model, torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1)


def train_step(model, optimizer, batch, sequence):
    tokens = torch.randint(model.embedding.num_embeddings, (batch, sequence + 1), device="cuda")
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss = loss.detach()
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    return loss


def training_state(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def resume(model, optimizer, folder):
    """How many steps the checkpoint has done, or 0 if there is none."""
    if folder is None or not os.path.exists(os.path.join(folder, ".metadata")):
        return 0
    state = training_state(model, optimizer, 0)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    report(f"resumed after step {state['step']}")
    return state["step"]


def train(args, last_step):
    torch.manual_seed(0)
    model, optimizer = build(MODELS[args.model])
    report(f"{sum(p.numel() for p in model.parameters()):,} parameters on {dist.get_world_size()} GPUs")
    done = resume(model, optimizer, args.checkpoint)

    torch.manual_seed(done * dist.get_world_size() + dist.get_rank())
    for step in range(done + 1, last_step + 1):
        loss = train_step(model, optimizer, args.batch, args.sequence)
        report(f"step {step}: loss {loss.item():.3f}, peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        if args.checkpoint:
            dcp.save(training_state(model, optimizer, step), checkpoint_id=args.checkpoint)


def report(text):
    if dist.get_rank() == 0:
        print(text)


def main():
    parser = argparse.ArgumentParser(description="Train a Llama with FSDP2, on random tokens.")
    parser.add_argument("--model", choices=MODELS, default="70b")
    parser.add_argument("--batch", type=int, default=1, help="sequences per GPU")
    parser.add_argument("--sequence", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--checkpoint", help="the folder to save to and resume from")
    parser.add_argument("--restart-after", type=int, metavar="STEP", help="build everything anew after this step")
    args = parser.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    if args.restart_after:
        train(args, args.restart_after)
        gc.collect()  # FSDP's hooks keep the old model in reference cycles
    train(args, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
