"""`logitd score` over Ray Data. The driver reads and writes the files, so workers need no shared disk."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from logitd.batch.models.choice import ModelChoice
from logitd.batch.records import Record, Row
from logitd.batch.scorer import Scorer
from logitd.cluster.placement import worker_resources
from logitd.errors import EngineError

_BLOCK_ROWS, _BLOCK_BYTES = 512, 4 << 20  # A block is what a lost worker's successor scores again.
_RECORDS_PER_YIELD = 16

Batch = dict[str, Any]


class _Worker:
    def __init__(self, scorer: Scorer, choice: ModelChoice) -> None:
        self._scorer, self._models = scorer, [choice.open(forgets=not scorer.layout.requests)]
        scorer.try_out(self._models)

    def __call__(self, block: Any) -> Iterator[Batch]:
        rows = map(ray.cloudpickle.loads, block["row"].to_pylist())
        # A list, since a reply is otherwise encoded only as it is written.
        records = (record._replace(encoded=list(record.encoded)) for record in self._scorer.records(rows, self._models))
        while some := list(map(ray.cloudpickle.dumps, islice(records, _RECORDS_PER_YIELD))):
            yield {"record": np.array(some, object)}


def score_on_ray(workers: int, scorer: Scorer, rows: Iterator[Row], choice: ModelChoice) -> Iterator[Record]:
    resources = worker_resources(workers, choice.config)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    # Blocks that do not fit Ray's object store spill to its disk.
    dataset = ray.data.from_arrow_refs([ray.put(block) for block in _blocks(rows)]).map_batches(
        _Worker,
        fn_constructor_args=(scorer, choice),
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=2),
        batch_size=None,
        batch_format="pyarrow",
        **resources,
    )
    try:
        for batch in dataset.iter_batches(batch_size=None):
            yield from map(ray.cloudpickle.loads, batch["record"])
    except ray.exceptions.RayError as error:
        raise EngineError(f"a Ray worker failed: {str(error).strip().splitlines()[-1]}") from error


def _blocks(rows: Iterator[Row]) -> Iterator[Any]:
    pickled, size = [], 0
    for row in rows:
        pickled.append(ray.cloudpickle.dumps(row))
        size += len(pickled[-1])
        if len(pickled) == _BLOCK_ROWS or size >= _BLOCK_BYTES:
            yield pa.table({"row": pickled})
            pickled, size = [], 0
    if pickled:
        yield pa.table({"row": pickled})
