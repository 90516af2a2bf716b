"""Time a one-token request behind each kind of large one, and what it costs the large one.

python -m benchmarks.fairness [--model NAME]
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.serving import ids, timed
from tests.support.server import Server

SAMPLED = {"ignore_eos": True, "max_tokens": 48}
AMBIGUOUS = "start: s\ns: s s | /[a-z ]/"
LARGE = {
    "256 samples": lambda: {"prompt": [ids(16), ids(16)], "n": 128, **SAMPLED},
    "512 samples, for 256 seats": lambda: {
        "prompt": [ids(16) for _ in range(4)],
        "n": 128,
        **SAMPLED,
        "max_tokens": 24,
    },
    "512 scored prompts": lambda: {"prompt": [ids(32) for _ in range(512)], "prompt_logprobs": 0, "max_tokens": 0},
    "an 8,000-token prompt": lambda: {"prompt": ids(8000), "max_tokens": 1},
    "prompt_logprobs: -1": lambda: {"prompt": ids(400), "prompt_logprobs": -1, "max_tokens": 0},
    "an ambiguous grammar": lambda: {"prompt": "The sky", "guided_grammar": AMBIGUOUS, "seed": 0, "n": 4, **SAMPLED},
}
MOMENTS = (0.1, 0.4, 0.7)  # When the small requests arrive, as shares of the large one's time.


def measure(server, body):
    alone, _ = timed(server, **body())
    with ThreadPoolExecutor(1) as pool:
        began, large, waits = time.perf_counter(), pool.submit(timed, server, **body()), []
        for moment in MOMENTS:
            time.sleep(max(0, began + moment * alone - time.perf_counter()))
            waits.append(timed(server, prompt=ids(12), max_tokens=1)[0])
        return alone, large.result()[0], max(waits)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with Server(args.model) as server:
        for name, body in LARGE.items():
            runs = [measure(server, body) for _ in range(args.runs)]
            alone, beside, wait = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{name}: {alone:.2f} s alone and {beside:.2f} s beside small requests, which wait up to {wait:.3f} s"
            )


if __name__ == "__main__":
    main()
