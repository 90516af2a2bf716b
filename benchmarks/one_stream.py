"""Tokens per second for one stream of real chat, on any OpenAI-compatible server. It shows what speculation gains.

python benchmarks/one_stream.py URL [NAME ...]

Each request has a salt of its own, so that no earlier reply can be guessed from. The first token is not timed.
"""

import json
import sys
import time

import httpx

QUESTIONS = [
    "Explain why the sky is blue.",
    "How do I make a good omelette?",
    "Write a Python function that merges two sorted lists, and explain it.",
]
CODE = '''def read_scores(path):
    """Return the mean score of each student in a CSV file."""
    scores = {}
    with open(path) as file:
        for line in file:
            name, value = line.strip().split(",")
            scores.setdefault(name, []).append(float(value))
    return {name: sum(values) / len(values) for name, values in scores.items()}
'''
EDITS = [
    f"Rename `{old}` to `{new}` in this code:\n```python\n{CODE}```"
    for old, new in [("scores", "marks"), ("file", "source")]
]
ROWS = {
    "greedy": (QUESTIONS, {"temperature": 0}),
    "sampled": (QUESTIONS, {"temperature": 1, "seed": 1}),
    "edit": (EDITS, {"temperature": 0}),
}


def decode(client, prompt, fields):
    """Return the tokens after the first chunk, and their seconds."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 96, "stream": True, **fields}
    began = None
    with client.stream(
        "POST", "/v1/chat/completions", json={**body, "stream_options": {"include_usage": True}}
    ) as reply:
        for line in reply.raise_for_status().iter_lines():
            chunk = json.loads(line[6:]) if line.startswith("data: {") else {}
            if began is None and any(choice["delta"].get("content") for choice in chunk.get("choices", ())):
                began = time.perf_counter()
            if chunk.get("usage"):
                return chunk["usage"]["completion_tokens"] - 1, time.perf_counter() - began
    raise ValueError("the stream had no usage")


def tokens_per_second(url, name):
    prompts, fields = ROWS[name]
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
        runs = [decode(client, prompt, {"cache_salt": str(time.time_ns()), **fields}) for prompt in prompts]
    tokens, seconds = map(sum, zip(*runs, strict=True))
    return tokens / seconds


def main(url, *names):
    for name in names or ROWS:
        print(f"{name}: {tokens_per_second(url, name):.1f} tokens/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
