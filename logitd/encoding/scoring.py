"""The reply of /v1/logprobs, which is also a line of `logitd score`."""

import math

from logitd.encoding.kernel import FLOOR
from logitd.encoding.logprobs import Json, LogprobWriter
from logitd.encoding.rows import PackedArray, TokenTable
from logitd.frontend.job import Job
from logitd.frontend.outputs import Score
from logitd.frontend.scoring import Scoring


def usage(job: Job, completion_tokens: int = 0) -> Json:
    prompt_tokens = job.prompt_tokens
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
    }


def score_reply(scoring: Scoring, table: TokenTable) -> Json:
    """Return a finished job's reply, ready for `Document`."""
    params = scoring.params
    writer = LogprobWriter(table, packed=params.packed, entropy=params.return_entropy)

    def result(continuation: Score) -> Json:
        fields = {
            # A long text may truly sum to less than the floor, so only -inf is raised to it.
            "logprob": FLOOR if continuation.logprob == -math.inf else continuation.logprob,
            "probability": continuation.probability,
            "is_greedy": continuation.is_greedy,
            **writer.arrays(continuation.rows),
        }
        if params.include_logprobs_decode_token:
            fields["tokens"] = writer.tokens(continuation.rows)
        if (mask := continuation.loss_mask) is not None:
            fields["loss_mask"] = PackedArray(mask) if params.packed else mask.tolist()
        if continuation.hidden_states is not None:
            fields["hidden_states"] = PackedArray(continuation.hidden_states)
        return fields

    items = [
        {"context_tokens": item.context_tokens, "results": [*map(result, item.results)]} for item in scoring.read()
    ]
    return {**(items[0] if params.items is None else {"items": items}), "usage": usage(scoring)}
