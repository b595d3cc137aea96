"""Loss functions."""

from __future__ import annotations

from dataclasses import replace

from torch_fake.costs.calls import OpCall
from torch_fake.costs.families.indexing import GATHER, SCATTER
from torch_fake.costs.families.pointwise import POINTWISE
from torch_fake.costs.families.reductions import REDUCTION
from torch_fake.costs.records import aten, define
from torch_fake.costs.scratch import Scratch

_NO_REDUCTION = 0


def contiguous_operands(call: OpCall, memory: Scratch) -> None:
    memory.contiguous(call["self"], call["target"])


def unreduced_scratch(call: OpCall, memory: Scratch) -> None:
    if call["reduction"] != _NO_REDUCTION:
        memory.take(max(call["self"].numel, call["target"].numel) * call.outputs[0].itemsize)


def logits_scratch(call: OpCall, memory: Scratch) -> None:
    memory.take(call["self"].copy_bytes)  # its log-sigmoid
    unreduced_scratch(call, memory)
    memory.outputs()


_SINGLE_PASSES = """
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward soft_margin_loss
    soft_margin_loss_backward multi_margin_loss multi_margin_loss_backward
"""

define(aten("nll_loss_forward nll_loss2d_forward"), replace(GATHER, scratch=contiguous_operands))
define(aten("nll_loss_backward nll_loss2d_backward"), SCATTER)
define(aten("mse_loss smooth_l1_loss huber_loss"), replace(REDUCTION, scratch=unreduced_scratch))
define(aten("binary_cross_entropy"), replace(POINTWISE, scratch=unreduced_scratch))
define(aten("binary_cross_entropy_with_logits"), replace(POINTWISE, scratch=logits_scratch))
define(aten(_SINGLE_PASSES), POINTWISE)
