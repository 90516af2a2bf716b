"""Score rows: the one form that logprobs take between the head and the caller."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# A 1-D structured array with one record per token; `ScoreSpec.dtype` names the fields.
ScoreRows = NDArray[Any]


class ModelShape(NamedTuple):
    """What decides how wide a row can be."""

    vocab_size: int
    hidden_size: int
    expert_layers: int = 0
    expert_picks: int = 0  # In each of those layers,
    expert_count: int = 0  # out of so many.


@dataclass(frozen=True)
class ScoreSpec:
    """What to report at each position. Rows with equal specs are computed together."""

    k: int = 0  # The best k, in order; never -1.
    id_order: bool = False  # With k = V: `top_logprobs` is indexed by id, and `top_ids` is empty.
    selected: int = 0  # How many caller-chosen ids each row reports.
    entropy: bool = False
    normalized: bool = True  # False reports logits in place of logprobs.
    processed: bool = False  # Generated tokens only: the distribution really sampled from.
    temperature: float = 1.0  # Divides the raw logits.
    top_p: float = 1.0  # Renormalises the raw distribution over its nucleus.
    # These two are counts of values, from the position before the token's: the one that predicts it.
    hidden: int = 0
    experts: int = 0

    @cached_property
    def of_head(self) -> "ScoreSpec":
        return replace(self, hidden=0, experts=0)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """Every field is 4 bytes wide, so rows can also be viewed as an int32 or float32 matrix."""
        return np.dtype(
            [
                ("token_id", "<i4"),
                ("logprob", "<f4"),
                ("rank", "<i4"),
                ("entropy", "<f4"),
                ("top_ids", "<i4", (0 if self.id_order else self.k,)),
                ("top_logprobs", "<f4", (self.k,)),
                ("selected_ids", "<i4", (self.selected,)),
                ("selected_logprobs", "<f4", (self.selected,)),
                *[("hidden", "<f4", (self.hidden,))] * bool(self.hidden),
                *[("experts", "<i4", (self.experts,))] * bool(self.experts),
            ]
        )


def fitted(rows: ScoreRows, spec: ScoreSpec) -> ScoreRows:
    """The rows under another spec. Longer columns are cut short, and new ones are left unset."""
    if rows.dtype == spec.dtype:
        return rows
    out = np.empty(len(rows), spec.dtype)
    for name in {*(rows.dtype.names or ())}.intersection(spec.dtype.names or ()):
        out[name] = rows[name][:, : out[name].shape[1]] if out[name].ndim == 2 else rows[name]
    return out


def blank(rows: ScoreRows) -> None:
    """Mark rows as having no prediction: NaN for values, -1 for ids and ranks."""
    for name in rows.dtype.names or ():
        rows[name] = np.nan if rows[name].dtype.kind == "f" else -1
