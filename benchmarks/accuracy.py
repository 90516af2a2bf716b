"""Measure any server's error against float32 transformers, and how far a sample moves when it is scored again.

python -m benchmarks.accuracy URL
"""

import sys

import httpx
import numpy as np

from tests.support.models import real_text, reference_logprobs


def main(url):
    client = httpx.Client(base_url=url, timeout=300, trust_env=False)
    model = client.get("/v1/models").json()["data"][0]["id"]

    def complete(prompt, **fields):
        body = {"model": model, "prompt": prompt, "logprobs": 0, "return_token_ids": True, **fields}
        return client.post("/v1/completions", json=body).raise_for_status().json()["choices"]

    def score(ids):
        return np.array(complete(ids, echo=True, max_tokens=1)[0]["logprobs"]["token_logprobs"][1:-1])

    ids = real_text(model, 1200)
    errors = score(ids) - reference_logprobs(model, ids[:-1])[np.arange(len(ids) - 1), ids[1:]]
    print(f"error against float32: {np.sqrt(np.mean(errors**2)):.3f} nats RMS")

    # The salt keeps the scoring pass from reusing the sampling pass's cache.
    samples = complete(ids[:32], n=8, max_tokens=128, ignore_eos=True, temperature=1, seed=0, cache_salt="sampling")
    gaps = [score(ids[:32] + sample["token_ids"])[31:] - sample["logprobs"]["token_logprobs"] for sample in samples]
    print(f"a sampled token, scored again: up to {np.abs(gaps).max():.3g} nats apart")


if __name__ == "__main__":
    main(sys.argv[1])
