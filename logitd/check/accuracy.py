"""The error of logitd's logprobs, against what rounding alone does to this model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from logitd.check import reference
from logitd.check.findings import Finding
from logitd.frontend.outputs import Logprobs
from logitd.frontend.params import SamplingParams
from logitd.llm import LLM

_ALTERNATIVES = 5
# A limit is so many times the error that bfloat16 rounding gives transformers itself.
_HALF_ALLOWANCE, _FLOAT_ALLOWANCE = 3.0, 0.05
_LEAST_LIMIT = 1e-4


class Errors(NamedTuple):
    """Over positions, in nats. The largest are not judged: a router may pick another of two nearly equal experts."""

    rms: float
    median: float
    p90: float


def score(llm: LLM, ids: list[int]) -> Logprobs:
    [output] = llm.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=_ALTERNATIVES), use_tqdm=False)
    assert output.prompt_logprobs is not None
    return output.prompt_logprobs[1:]


def judge(served: Logprobs, folder: Path, ids: list[int], *, dtype: torch.dtype, int8: bool) -> Finding:
    """`served` is what `score` gave for the model in `folder`."""
    model = reference.load_reference(folder)
    exact = reference.logprobs(model, ids)
    reference.round_in_place(model, int8=int8)
    rounded = reference.logprobs(model, ids)

    def at(rows: torch.Tensor, top_ids: torch.Tensor) -> NDArray[np.float32]:
        return rows.gather(1, torch.cat([torch.tensor(ids[1:])[:, None], top_ids], dim=1)).numpy()

    def errors(values: NDArray[np.float32], top_ids: torch.Tensor) -> Errors:
        """A value must be right for its token, and also for its place among the best."""
        best = exact.topk(top_ids.shape[1]).indices
        gaps = np.maximum(abs(values - at(exact, top_ids)), abs(values - at(exact, best)))
        each = np.sqrt(np.mean(gaps**2, axis=1))
        return Errors(float(np.sqrt(np.mean(gaps[:, 0] ** 2))), *map(float, np.quantile(each, [0.5, 0.9])))

    actual = errors(np.column_stack([served.logprobs, served.top_logprobs]), torch.tensor(served.top_token_ids).long())
    rounded_best = rounded.topk(served.top_logprobs.shape[1]).indices
    expected = errors(at(rounded, rounded_best), rounded_best)
    allowance = _FLOAT_ALLOWANCE if dtype == torch.float32 else _HALF_ALLOWANCE
    limits = Errors(*(max(_LEAST_LIMIT, allowance * error) for error in expected))
    figures = actual._asdict() | {"median_limit": limits.median, "p90_limit": limits.p90, "tokens": len(ids)}
    text = (
        f"{actual.rms:.2g} nats RMS on {len(ids)} tokens; median {actual.median:.2g} (limit {limits.median:.2g}), "
        f"90th percentile {actual.p90:.2g} (limit {limits.p90:.2g}). "
        f"The limits are {allowance:g} times the error that rounding gives transformers itself"
    )
    return Finding(
        "error against transformers", actual.median <= limits.median and actual.p90 <= limits.p90, text, figures
    )
