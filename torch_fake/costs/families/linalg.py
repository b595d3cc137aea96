"""Solvers and factorizations. None has a time rule, so profiles name them."""

from __future__ import annotations

from torch_fake.costs.calls import OpCall
from torch_fake.costs.records import Cost, aten, define
from torch_fake.costs.scratch import CublasWorkspace, Scratch


def solve_scratch(call: OpCall, memory: Scratch) -> None:
    memory.requests.append(CublasWorkspace(lt=False))


define(aten("linalg_solve_triangular triangular_solve linalg_lu_solve"), Cost(scratch=solve_scratch))
define(aten("_linalg_check_errors _linalg_eigh linalg_eig _linalg_svd"), Cost(waits=True))
