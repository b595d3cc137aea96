"""Small transformers models through a training step, on fake CPU and fake CUDA, against a real run on the CPU.

    python benchmarks/model_zoo.py [--upstream] [MODEL_TYPE ...]

A model passes if its loss, logits and gradients have the real run's shapes and dtypes, on the device that was asked
for. Nothing is downloaded. Exits with 1 if torch_fake fails one.
"""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch._subclasses import fake_tensor as upstream

import torch_fake

BATCH, TOKENS, PIXELS = 2, 12, 64
TASKS = {
    "CausalLM": "bloom codegen falcon gemma2 gpt2 gpt_neox gptj llama mistral mixtral olmo opt phi3 qwen2 qwen3_moe",
    "MaskedLM": "albert bert deberta-v2 distilbert electra roberta",
    "Seq2SeqLM": "bart pegasus t5",
    "ImageClassification": "beit convnext dinov2 mobilenet_v2 resnet vit",
}
ZOO = {model_type: task for task, model_types in TASKS.items() for model_type in model_types.split()}
# Each configuration takes those of these that it has.
SMALL = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 128,
    "num_key_value_heads": 2, "head_dim": 8, "rotary_dim": 4, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2,
    "embedding_size": 16, "word_embed_proj_dim": 32, "ffn_dim": 48, "hidden_dim": 48, "moe_intermediate_size": 16,
    "num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "decoder_layers": 2, "num_decoder_layers": 2,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "d_ff": 48, "d_kv": 8,
    "image_size": PIXELS, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1], "num_stages": 4,
    "depth_multiplier": 0.25,
}  # fmt: skip


def build(model_type: str, device: str = "cpu") -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """The model, and inputs from which it computes a loss. Sentences are padded."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    default = config_class()
    fields = {name: default.attribute_map.get(name, name) for name in SMALL}
    config = config_class(**{field: SMALL[name] for name, field in fields.items() if field in vars(default)})
    if config.is_encoder_decoder:
        config.decoder_start_token_id = config.pad_token_id
    with torch.device(device):
        model = getattr(transformers, f"AutoModelFor{ZOO[model_type]}").from_config(config).train()
        if ZOO[model_type] == "ImageClassification":
            return model, {"pixel_values": torch.randn(BATCH, 3, PIXELS, PIXELS), "labels": torch.arange(BATCH)}
        tokens = torch.randint(3, SMALL["vocab_size"], (BATCH, TOKENS))
        mask = torch.arange(TOKENS) < TOKENS - torch.arange(BATCH)[:, None]
        return model, {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def train(model_type: str, device: str) -> list[Any]:
    model, inputs = build(model_type, device)
    output = model(**inputs)
    output.loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    tensors = [output.loss, output.logits, *(parameter.grad for parameter in model.parameters())]
    return [None if each is None else (each.shape, each.dtype, each.device.type == device) for each in tensors]


def passes(new_mode: Callable[[], Any], model_type: str, device: str, expected: list[Any]) -> bool:
    """In a copy of this process, since autograd may abort on a CUDA tensor where there is no driver."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    status = 1
    try:
        with new_mode():
            status = int(train(model_type, device) != expected)
    except Exception as error:
        print(f"{model_type} on {device}: {type(error).__name__}: {str(error)[:100]!r}", file=sys.stderr)
    finally:
        os._exit(status)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ZOO), metavar="MODEL_TYPE")
    parser.add_argument("--upstream", action="store_true", help="also try torch._subclasses.fake_tensor")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)  # autograd's threads do not survive a fork
    engines = {"torch_fake": torch_fake.FakeTensorMode}
    if args.upstream:
        engines["upstream"] = lambda: upstream.FakeTensorMode(allow_non_fake_inputs=True)
    with torch_fake.FakeTensorMode():
        torch.ones(1, device="cuda")  # loads once what each copy would load again
    scores = {(engine, device): 0 for engine in engines for device in ("cpu", "cuda")}
    for model_type in args.models:
        expected = train(model_type, "cpu")
        results = {key: passes(engines[key[0]], model_type, key[1], expected) for key in scores}
        scores = {key: score + results[key] for key, score in scores.items()}
        print(f"{model_type:14}", *(f"{'ok' if result else 'FAILS':6}" for result in results.values()), flush=True)
    for (engine, device), score in scores.items():
        print(f"{engine} on fake {device}: {score} of {len(args.models)}")
    return int(min(scores["torch_fake", "cpu"], scores["torch_fake", "cuda"]) < len(args.models))


if __name__ == "__main__":
    sys.exit(main())
