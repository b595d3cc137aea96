"""Deferred initialisation: one rank's shards of a large Llama, or public models against an eager run.

Usage: python benchmarks/deferred_init.py shard [--ranks 512] [--rank 5]
       python benchmarks/deferred_init.py models
"""

import argparse
import resource
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import torch_fake

LLAMA_70B = {
    "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
    "num_key_value_heads": 8, "vocab_size": 128256,
}  # fmt: skip
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TRANSFORMERS = {
    **dict.fromkeys(("bert", "gpt2", "modernbert", "vit", "t5", "wav2vec2"), SMALL),
    **dict.fromkeys(("llama", "mixtral"), SMALL | {"intermediate_size": 96, "num_key_value_heads": 2}),
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2},
    "whisper": {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1},
}
TORCHVISION = "resnet18", "mobilenet_v3_small", "efficientnet_b0", "googlenet", "swin_t"
TIMM = "vit_tiny_patch16_224", "convnext_atto", "levit_128s", "maxvit_pico_rw_256", "eva02_tiny_patch14_224"


def peak_mebibytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def shard(rank, ranks):
    start = time.process_time()
    with torch_fake.as_rank(rank, nnodes=ranks), torch_fake.FakeTensorMode(deferred_init=True):
        dist.init_process_group("nccl")
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_70B))
        for module in [*model.model.layers, model]:
            fully_shard(module)
    built, before = time.process_time(), peak_mebibytes()
    torch_fake.materialize(model, "cpu")
    seconds, added = time.process_time() - built, peak_mebibytes() - before
    size = sum(parameter.to_local().nbytes for parameter in model.parameters()) / 2**20
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters; rank {rank} of {ranks} holds {size:.0f} MiB")
    print(f"built and sharded in {built - start:.1f} CPU seconds, with a peak of {before:.0f} MiB resident")
    print(f"materialized in {seconds:.1f} CPU seconds, which added {added:.0f} MiB to the peak")
    print(f"standard deviation of a shard: {model.lm_head.weight.to_local().std():.5f}, of 0.02")


def builders():
    import timm
    import torchvision

    for name, sizes in TRANSFORMERS.items():
        config = transformers.AutoConfig.for_model(name, **sizes)
        yield name, lambda config=config: transformers.AutoModel.from_config(config)
    for name in TORCHVISION:
        yield name, lambda name=name: torchvision.models.get_model(name)
    for name in TIMM:
        yield name, lambda name=name: timm.create_model(name)


def models():
    for name, build in builders():
        torch.manual_seed(0)
        eager, next_draw = build(), torch.rand(4)
        torch.manual_seed(0)
        with torch_fake.FakeTensorMode(deferred_init=True):
            model = build()
        torch_fake.materialize(model)
        ours, theirs = (dict(each.named_parameters()) | dict(each.named_buffers()) for each in (model, eager))
        differing = [key for key in ours | theirs if not torch.equal(ours[key], theirs[key])]
        differing += ["the next draw"] * (not torch.equal(torch.rand(4), next_draw))
        print(f"{name:24} {len(theirs):4} tensors, differing: {differing or 'none'}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["shard", "models"])
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--rank", type=int, default=5)
    options = parser.parse_args()
    shard(options.rank, options.ranks) if options.what == "shard" else models()
