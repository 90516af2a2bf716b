"""`logitd score` over Ray Data. The driver reads and writes the files, so workers need no shared disk."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from logitd.batch.records import Line, Record
from logitd.cluster.placement import worker_resources
from logitd.engine.config import EngineConfig
from logitd.errors import EngineError
from logitd.frontend.limits import Limits

_BLOCK_LINES, _BLOCK_BYTES = 512, 4 << 20  # A block is what a lost worker's successor scores again.
_RECORDS_PER_YIELD = 16

Batch = dict[str, Any]


class _Worker:
    def __init__(self, config: EngineConfig, limits: Limits, as_parquet: bool) -> None:
        from logitd.batch.scorer import Scorer  # The driver needs no torch.

        self._scorer = Scorer(config, limits, as_parquet)
        self._as_parquet = as_parquet

    def __call__(self, block: Any) -> Iterator[Batch]:
        records = map(self._portable, self._scorer.records(Line(**row) for row in block.to_pylist()))
        while some := list(islice(records, _RECORDS_PER_YIELD)):
            yield {"record": np.array(some, object)}

    def _portable(self, record: Record) -> bytes:
        encoded = record.encoded if self._as_parquet else [bytes(record.encoded)]
        data: bytes = ray.cloudpickle.dumps(record._replace(line=record.line._replace(data=None), encoded=encoded))
        return data


def score_on_ray(
    workers: int, lines: Iterator[Line], config: EngineConfig, limits: Limits, as_parquet: bool
) -> Iterator[Record]:
    resources = worker_resources(workers, config)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    # Blocks that do not fit Ray's object store spill to its disk.
    dataset = ray.data.from_arrow_refs([ray.put(block) for block in _blocks(lines)]).map_batches(
        _Worker,
        fn_constructor_args=(config, limits, as_parquet),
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


def _blocks(lines: Iterator[Line]) -> Iterator[Any]:
    schema = pa.schema({"number": pa.int64(), "digest": pa.string(), "data": pa.binary(), "end": pa.int64()})
    rows, size = [], 0
    for line in lines:
        rows.append(line._asdict())
        size += len(line.data or b"")
        if len(rows) == _BLOCK_LINES or size >= _BLOCK_BYTES:
            yield pa.Table.from_pylist(rows, schema)
            rows, size = [], 0
    if rows:
        yield pa.Table.from_pylist(rows, schema)
