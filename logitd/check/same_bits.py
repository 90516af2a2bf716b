"""Runs the same requests in different ways, and compares their results for equality."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np

from logitd.check.findings import Finding
from logitd.frontend.params import SamplingParams
from logitd.llm import LLM

NEW_TOKENS = 12
_ALTERNATIVES, _TOP_K = 5, 4
_SHARES = (0.002, 0.01, 0.03, 0.07, 0.15, 0.3, 1)  # Of the text, for each prompt.
_SAMPLING: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"top_k": _TOP_K},
    {"top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.5},
)
_CROWD = 100  # Short requests that fill the batch.


def check_same_bits(llm: LLM, ids: list[int]) -> Iterator[Finding]:
    prompts = [ids[-max(1, round(share * len(ids))) :] for share in _SHARES]
    requests = list(zip(prompts, cycle(_SAMPLING)))

    def run(salt: str, batch: list[tuple[list[int], dict[str, Any]]]) -> list[Any]:
        """Each request's score rows: its prompt's, and then its reply's."""
        common: dict[str, Any] = {"max_tokens": NEW_TOKENS, "logprobs": _ALTERNATIVES, "prompt_logprobs": _ALTERNATIVES}
        params = [SamplingParams(**common | own, seed=1, ignore_eos=True, cache_salt=salt) for _, own in batch]
        outputs: list[Any] = llm.generate([prompt for prompt, _ in batch], params, use_tqdm=False)
        return [np.concatenate([out.prompt_logprobs.rows[1:], out.outputs[0].logprobs.rows]) for out in outputs]

    alone = [rows for index, request in enumerate(requests) for rows in run(f"alone {index}", [request])]
    crowd = [(ids[start % len(ids) :][:3], _SAMPLING[0]) for start in range(_CROWD)]
    batched = run("batched", requests + crowd)[: len(requests)]
    yield _compare("same bits in a batch", alone, batched)
    yield _compare("same bits from the cache", batched, run("batched", requests))
    replies = [rows[-NEW_TOKENS:] for rows in alone]
    whole = [prompt + reply["token_id"].tolist() for prompt, reply in zip(prompts, replies, strict=True)]
    yield _compare("same bits when scored again", alone, run("scored", [(own, {"max_tokens": 0}) for own in whole]))

    greedy, top_k = (max(int(reply["rank"].max()) for reply in replies[kind :: len(_SAMPLING)]) for kind in (0, 1))
    # A tie with the last kept token is kept too, so ranks alone would not do.
    kept = all(
        (reply["logprob"] >= reply["top_logprobs"][:, _TOP_K - 1]).all() for reply in replies[1 :: len(_SAMPLING)]
    )
    text = f"the worst rank drawn is {greedy} when greedy, and {top_k} with top_k {_TOP_K}"
    yield Finding("sampling", greedy == 1 and kept, text)


def _compare(name: str, first: list[Any], second: list[Any]) -> Finding:
    pairs = [pair for both in zip(first, second, strict=True) for pair in zip(*both, strict=True)]
    differing = sum(one.tobytes() != other.tobytes() for one, other in pairs)
    figures: dict[str, float] = {"tokens": len(pairs), "differing": differing}
    return Finding(name, not differing, f"{differing} of {len(pairs)} tokens differ", figures)
