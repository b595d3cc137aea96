"""transformers' `generate` under `torch-fake run`: no unknown token ends a text, so it runs to its full length.

That is the case that takes the most memory and time. Unknown tokens decode to `?`.
"""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import torch

from torch_fake.engine.arguments import map_instances
from torch_fake.engine.diagnostics.assumptions import answer_with_local
from torch_fake.engine.patches import replaces, when_imported
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.engine.unknown_numbers import UnknownNumber, current_assumptions, is_marked
from torch_fake.engine.unknowns.exits import leave

_FULL_LENGTH = "generation runs to its full length"


def _is_open(answer: Any) -> bool:
    return current_assumptions().healthy and isinstance(answer, FakeTensor) and answer._contents.value is None


def _does_not_stop(original: Any, *args: Any, **kwargs: Any) -> Any:
    is_done = original(*args, **kwargs)
    if not _is_open(is_done):
        return is_done
    current_assumptions().note(_FULL_LENGTH)
    return torch.zeros_like(is_done)


@when_imported("transformers.generation.stopping_criteria")
def _adapt_stopping(module: ModuleType) -> None:
    for criterion in (module.EosTokenCriteria, module.StopStringCriteria):
        replaces(criterion, "__call__")(_does_not_stop)


@when_imported("transformers.generation.utils")
def _adapt_beam_search(module: ModuleType) -> None:
    answer_with_local(module.GenerationMixin._beam_search, "max_length")  # it cuts its results to the longest text

    @replaces(module.GenerationMixin, "_beam_search_has_unfinished_sequences")
    def goes_on(original: Any, *args: Any, **kwargs: Any) -> Any:
        answer = original(*args, **kwargs)
        if not _is_open(answer):
            return answer
        current_assumptions().note(_FULL_LENGTH)
        return ~inspect.signature(original).bind(*args, **kwargs).arguments["next_token_hits_stopping_criteria"].all()


@when_imported("transformers.tokenization_utils_base")
def _adapt_decoding(module: ModuleType) -> None:
    @replaces(module.PreTrainedTokenizerBase, "decode")
    def decode(original: Any, tokenizer: Any, token_ids: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        if isinstance(tokens, list) and tokens and (isinstance(tokens[0], list) or getattr(tokens[0], "shape", None)):
            return [decode(original, tokenizer, row, *args, **kwargs) for row in tokens]
        if not any(map(is_marked, tokens if isinstance(tokens, list) else [tokens])):
            return original(tokenizer, tokens, *args, **kwargs)
        if current_assumptions().covers_line():
            return original(tokenizer, map_instances(UnknownNumber, int, tokens), *args, **kwargs)
        leave("unknown tokens", may_follow=False)  # the program may go on to search or measure the text
        return "?"
