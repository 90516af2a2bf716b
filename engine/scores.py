"""Score rows: the one form that logprobs take between the head and the caller."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A 1-D structured array with one record per token; `ScoreSpec.dtype` names the fields.
ScoreRows = NDArray[Any]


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
            ]
        )


def blank(rows: ScoreRows) -> None:
    """Mark rows as having no prediction: NaN for values, -1 for ids and ranks."""
    for name in rows.dtype.names or ():
        rows[name] = np.nan if rows[name].dtype.kind == "f" else -1
