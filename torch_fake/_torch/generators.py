"""The state of a CPU generator as bytes. Its layout is `CPUGeneratorImplState`."""

import ctypes
import hashlib

import torch

from torch_fake._torch.classes import Generator
from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels

_WORDS = slice(24, 24 + 624 * 8)  # the Mersenne Twister's, after the seed and the position


def state_of(generator: torch.Generator) -> bytes:
    with real_kernels(), DisableTorchFunction():
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())


def set_state(generator: torch.Generator, state: bytes) -> torch.Generator:
    with real_kernels(), DisableTorchFunction():
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    return generator


def state_from_key(key: bytes, initial_seed: int = 0) -> bytes:
    """`manual_seed` keeps only 32 bits, so among a large model's blocks some would be equal."""
    state = bytearray(state_of(Generator().manual_seed(initial_seed)))
    state[_WORDS] = hashlib.shake_128(key).digest(_WORDS.stop - _WORDS.start)
    return bytes(state)
