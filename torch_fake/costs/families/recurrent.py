"""Recurrent layers."""

from __future__ import annotations

import math

from torch_fake.costs.calls import OpCall
from torch_fake.costs.families.pointwise import POINTWISE
from torch_fake.costs.records import Cost, aten, define
from torch_fake.engine.parts.metadata import Size


def _stack(*weights: str, passes: int = 1) -> Cost:
    def recurrent_flops(call: OpCall) -> Size:
        """Every position is multiplied by every weight matrix."""
        given = call[weights[0]] if len(weights) == 1 else [call[name] for name in weights]
        elements = sum(weight.numel for weight in given if len(weight.shape) == 2)
        return 2 * passes * math.prod(call["input"].shape[:-1]) * elements

    return Cost(flops=recurrent_flops)


define(aten("_cudnn_rnn"), _stack("weight"))
define(aten("_cudnn_rnn_backward"), _stack("weight", passes=2))
define(aten("mkldnn_rnn_layer"), _stack("weight0", "weight1"))
define(aten("mkldnn_rnn_layer_backward"), _stack("weight1", "weight2", passes=2))
define(aten("_thnn_fused_gru_cell _thnn_fused_gru_cell_backward"), POINTWISE)
define(aten("_thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl"), POINTWISE)
