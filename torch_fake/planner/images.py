"""An image for each example of a model that reads images among its tokens, such as LLaVA.

Families pack pixels in different ways, and spend different numbers of tokens on an image. Each packing that the
signature allows is tried, and the model's own encoder tells the number of tokens.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SIDE = 448  # where the model takes any size

Packing = Callable[[int, str], dict[str, Tensor]]  # the image arguments, for a batch size and a device


class ImageInput(NamedTuple):
    pack: Packing
    token: int
    tokens: int  # that one image takes

    def add_to(self, inputs: dict[str, Any], accepted: Any) -> None:
        ids = inputs["input_ids"]
        ids.masked_fill_(ids == self.token, int(self.token == 0))
        ids[:, : self.tokens] = self.token
        inputs.update(self.pack(len(ids), ids.device.type))
        for name in {"token_type_ids", "mm_token_type_ids"} & set(accepted):
            inputs[name] = (ids == self.token).long()


def find_image_input(model: Any, shape: tuple[int, ...] | None) -> ImageInput | None:
    """Tried before the model goes to the GPU, so that the attempts leave nothing in its memory."""
    accepted, config = inspect.signature(model.forward).parameters, model.config
    token = getattr(config, "image_token_id", None)
    token = getattr(config, "image_token_index", None) if token is None else token
    encoder = model if hasattr(model, "get_image_features") else model.base_model
    if token is None or "pixel_values" not in accepted or not hasattr(encoder, "get_image_features"):
        return None
    if token >= (vocabulary := config.get_text_config().vocab_size):  # which number it is changes no size
        token = config.image_token_id = config.image_token_index = vocabulary - 1
    for pack in _packings(model, accepted, shape):
        try:
            with torch.no_grad():
                image = ImageInput(pack, token, _token_count(encoder, pack(1, model.device.type)))
                inputs = {"input_ids": torch.ones(1, image.tokens + 1, dtype=torch.long, device=model.device)}
                image.add_to(inputs, accepted)
                model(**inputs)
        except Exception:  # each family rejects a packing with errors of its own
            continue
        finally:
            _forget_positions(model)
        return image
    return None


def _forget_positions(model: Any) -> None:
    """Qwen-VL keeps the last call's position offsets for generation."""
    if getattr(model.base_model, "rope_deltas", None) is not None:
        model.base_model.rope_deltas = None


def _token_count(encoder: Any, image: dict[str, Tensor]) -> int:
    config, accepted = encoder.config, inspect.signature(encoder.get_image_features).parameters
    required = [name for name, each in accepted.items() if each.default is each.empty and hasattr(config, name)]
    features = encoder.get_image_features(**image, **{name: getattr(config, name) for name in required})
    features = getattr(features, "pooler_output", features)
    return sum(each.numel() // each.shape[-1] for each in ([features] if isinstance(features, Tensor) else features))


def _packings(model: Any, accepted: Any, shape: tuple[int, ...] | None) -> Iterator[Packing]:
    vision = getattr(model.config, "vision_config", model.config)
    side = getattr(vision, "image_size", None) or _SIDE
    channels = getattr(vision, "num_channels", None) or getattr(vision, "in_channels", 3)
    shape = shape or (channels, *((side, side) if isinstance(side, int) else side))

    def packing(pixels: tuple[int, ...], *, is_flat: bool = False, **each_image: tuple[int, ...]) -> Packing:
        def pack(batch: int, device: str) -> dict[str, Tensor]:
            values = torch.ones(batch, *pixels, dtype=model.dtype, device=device)  # some look for blank images
            sizes = {name: torch.tensor([row], device=device).repeat(batch, 1) for name, row in each_image.items()}
            return {"pixel_values": values.flatten(0, 1) if is_flat else values, **sizes}

        return pack

    if "image_grid_thw" in accepted and isinstance(patch := getattr(vision, "patch_size", None), int):
        merged = getattr(vision, "spatial_merge_size", 1)
        rows, columns = (max(length // (patch * merged), 1) * merged for length in shape[-2:])
        numbers = channels * getattr(vision, "temporal_patch_size", 1) * patch * patch
        yield packing((rows * columns, numbers), is_flat=True, image_grid_thw=(1, rows, columns))
    yield packing(shape)
    yield packing((1, *shape))
    if "image_sizes" in accepted:
        yield packing(shape, image_sizes=shape[-2:])
        for tiles in (2, 3, 5):  # the whole image, and those of the smallest grid that holds it
            yield packing((tiles, *shape), image_sizes=shape[-2:])
