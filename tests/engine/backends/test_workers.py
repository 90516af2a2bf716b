"""The thread pool alone, with more workers than there are cores."""

import os

import pytest
import torch

from logitd.engine.backends.cpu import dense, rowwise
from logitd.engine.backends.cpu.backend import CpuBackend
from logitd.engine.backends.cpu.operations import RIDES, operation
from logitd.engine.backends.cpu.workers import Workers


def test_every_task_runs_once_and_operations_keep_their_order():
    def multiply_repeatedly(workers, rides):
        x, weight = torch.arange(400 * 32.0).view(400, 32).sin(), torch.linspace(0.5, 1.5, 32)
        # In place, so a task that ran twice, late or never would change the result.
        arguments = {"x": x, "by": weight, "out": x, "rows": 400, "accumulate": False, "by_stride": 0, "number": 0.0}
        arguments |= dict.fromkeys(("width", "by_width", "x_stride", "out_stride"), 32)
        step = operation(rowwise.multiply, 400 // dense.ROWS_PER_TASK, 0, **arguments)
        rider = operation(rowwise.multiply, RIDES, 0, **arguments) if rides else step
        program = Workers(workers).program([step, rider, step])
        for _ in range(20):
            program()
        return x

    for rides in (False, True):
        assert torch.equal(multiply_repeatedly(4 * os.cpu_count() + 1, rides), multiply_repeatedly(1, False))


def test_an_argument_goes_by_its_name():
    with pytest.raises(TypeError, match="rows"):
        operation(rowwise.multiply, 1, 0, x=torch.ones(1), by=torch.ones(1), out=torch.ones(1), width=1)


@pytest.mark.parametrize("work", [lambda x: x.mul_(2), lambda x: x + 1, lambda x: x.__setitem__(0, 1)])
def test_torch_work_in_a_captured_step_raises(work):
    with pytest.raises(RuntimeError, match="captured step"):
        CpuBackend(torch.device("cpu"), torch.float32).capture(lambda: work(torch.empty(2, 2)[:1]))
