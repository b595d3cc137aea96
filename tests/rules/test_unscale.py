import math

import torch

from torch_fake.engine.diagnostics.assumptions import FINITE
from torch_fake.engine.parts.values import known_value
from torch_fake.engine.values.finiteness import assume_healthy


def found_inf(grad):
    found = torch.zeros(())
    torch._amp_foreach_non_finite_check_and_unscale_([grad], found, torch.ones(()))
    return found


def test_gradients_that_the_program_made_infinite_are_not_taken_for_finite(mode):
    assume_healthy(mode)
    assert known_value(found_inf(torch.empty(8) * math.inf)) is None
    assert not any(what == FINITE for what, _ in mode.assumptions.implied)
    assert found_inf(torch.empty(8)).item() == 0
    assert any(what == FINITE for what, _ in mode.assumptions.implied)
