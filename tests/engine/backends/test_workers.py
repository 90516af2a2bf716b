"""The thread pool alone, with more workers than there are cores."""

import os

import torch

from logitd.engine.backends.cpu import dense
from logitd.engine.backends.cpu.operations import operation
from logitd.engine.backends.cpu.workers import Workers


def test_every_task_runs_once_and_operations_keep_their_order():
    def normalize_repeatedly(workers):
        x, weight = torch.arange(400 * 32.0).view(400, 32).sin(), torch.linspace(0.5, 1.5, 32)
        # In place, so a task that ran twice, late or never would change the result.
        step = operation(dense.rms_norm, 400 // dense.ROWS_PER_TASK, 0, x, weight, x, 400, 32, 1e-6)
        program = Workers(workers).program([step] * 3)
        for _ in range(20):
            program()
        return x

    assert torch.equal(normalize_repeatedly(4 * os.cpu_count() + 1), normalize_repeatedly(1))
