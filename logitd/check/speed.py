"""Times three kinds of work, each against the least that reading and multiplying the weights could take."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from logitd.check.ceilings import Ceilings
from logitd.check.findings import Finding
from logitd.engine.models.spec import Experts, Matrix, Spec
from logitd.frontend.params import SamplingParams
from logitd.llm import LLM

_LONG_ENOUGH = 2.0  # Seconds. A shorter run is repeated with more work.


class Work(NamedTuple):
    name: str
    sequences: int
    prompt_tokens: int
    new_tokens: int  # With none, the prompts are scored.

    @property
    def tokens(self) -> int:
        return self.sequences * (self.new_tokens or self.prompt_tokens)


def check_speed(llm: LLM, spec: Spec, weight_bytes: float, longest: int, ceilings: Ceilings) -> Iterator[Finding]:
    """`weight_bytes` is the size of one weight."""
    rng = np.random.default_rng(0)

    def seconds(work: Work) -> float:
        """Random prompts and a high temperature leave nothing to cache or to guess."""
        prompts = rng.integers(spec.head.outputs, size=(work.sequences, work.prompt_tokens)).tolist()
        scored: dict[str, Any] = {"logprobs" if work.new_tokens else "prompt_logprobs": 5}
        params = SamplingParams(max_tokens=work.new_tokens, temperature=2, ignore_eos=True, **scored)
        began = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - began

    brief, prompt = min(8, longest - 1), min(512, longest)
    for work in (Work("one stream", 1, 1, brief), Work("64 streams", 64, 1, brief), Work("scoring", 1, prompt, 0)):
        taken = seconds(work)
        if (more := min(32, int(_LONG_ENOUGH / taken))) > 1:
            longer = min(work.new_tokens * more, longest - 1)
            work = work._replace(new_tokens=longer, sequences=work.sequences * (1 if longer else more))
            taken = seconds(work)
        rate, ceiling = work.tokens / taken, work.tokens / _least_seconds(work, spec, weight_bytes, ceilings)
        text = f"{rate:,.0f} tokens/s, {rate / ceiling:.0%} of the ceiling"
        yield Finding(f"speed of {work.name}", None, text, {"tokens_per_second": rate, "ceiling": ceiling})


def _least_seconds(work: Work, spec: Spec, weight_bytes: float, ceilings: Ceilings) -> float:
    """Attention is left out, which at these lengths is a small part."""
    steps = work.new_tokens or 1
    rows = work.tokens // steps
    read = _weights_used(spec, rows) * weight_bytes / ceilings.bytes_per_second
    return steps * max(read, 2 * rows * _weights_used(spec, 1) / ceilings.flops)


def _weights_used(spec: Spec, rows: int) -> float:
    """By a step of so many rows, whose experts are picked at random."""
    tables = [spec.embedding, spec.positions, spec.layer_embeddings and spec.layer_embeddings.table]
    shares = dict.fromkeys(tables, 0.0)
    for block in spec.all(Experts):
        shares[block.up] = shares[block.down] = 1 - (1 - block.routing.picks / block.up.count) ** rows
    return sum(matrix.rows * matrix.inputs * shares.get(matrix, 1) for matrix in spec.all(Matrix))
