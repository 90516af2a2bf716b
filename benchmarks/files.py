"""Time the file commands and `logitd eval`, each in a process of its own.

python -m benchmarks.files share            The share of the time after start-up in which the engine runs a step
python -m benchmarks.files scale            Time per row and peak memory, at 20,000 and 200,000 rows
python -m benchmarks.files perplexity       Against a plain transformers loop
python -m benchmarks.files eval FLAG...     Against lm-eval's `hf` back end; the flags, such as --tasks, go to both
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = " ".join(" ".join(topics[name] for name in sorted(topics)).split()).split(" ")


def commands(model):
    return {
        "classify": ["classify", "--labels", " good", " bad", "--template", "Review: {text} Mood:", "--model", model],
        "perplexity": ["perplexity", "--model", model],
        "score": ["score", "--model", model, "--top-logprobs", "20"],
        "compare": ["compare", model, model, "--b-quantization", "int8"],
    }


def write_texts(path, rows, words):
    """No two start alike, so the cache saves nothing."""
    starts = random.Random(0).choices(range(len(PROSE) - words), k=rows)
    with path.open("w") as file:
        for number, start in enumerate(starts):
            print(json.dumps({"id": number, "text": " ".join([str(number), *PROSE[start : start + words]])}), file=file)
    return path


def measure(*words):
    """Run one of the `watch_` functions below in a new process, and return its figures with the whole time."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "benchmarks.files", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1]) | {"whole": time.perf_counter() - began}


def watch_logitd(*words):
    """Start-up ends when the last model has loaded."""
    from logitd.batch.models.local import LocalModel
    from logitd.cli import main
    from logitd.engine.engine import Engine

    load, step, loaded, steps = LocalModel.__init__, Engine._step, [], []

    def timed_load(*arguments, **options):
        load(*arguments, **options)
        loaded[:] = time.perf_counter(), time.thread_time(), time.process_time()

    def timed_step(engine):
        began, stepped = time.perf_counter(), step(engine)
        steps.append((began, time.perf_counter()))
        return stepped

    LocalModel.__init__, Engine._step = timed_load, timed_step
    assert main(words) == 0
    seconds, own = time.perf_counter() - loaded[0], time.thread_time() - loaded[1]
    busy, until = 0, loaded[0]
    for began, ended in sorted(steps):  # Two engines' steps overlap.
        busy, until = busy + max(0, ended - max(began, until)), max(until, ended)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {
        "seconds": seconds,
        "engine": busy / seconds,
        "own": own / seconds,
        "mib": peak,
        "cpu": time.process_time() - loaded[2],
    }


def watch_transformers(file, dtype):
    """One document at a time, as in transformers' guide to perplexity. Each of these fits the context."""
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    tokenizer, began, total = PreTrainedTokenizerFast.from_pretrained(MODEL), time.perf_counter(), 0
    with torch.inference_mode():
        for line in Path(file).read_text().splitlines():
            ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(json.loads(line)["text"])]])
            total -= model(ids, labels=ids, use_cache=False).loss.item() * (ids.shape[1] - 1)
    return {"seconds": time.perf_counter() - began, "logprob": total}


def watch_hf(*words):
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.models.huggingface import HFLM

    load, loaded = HFLM.__init__, []
    HFLM.__init__ = lambda *arguments, **options: (load(*arguments, **options), loaded.append(time.perf_counter()))[0]
    sys.argv = ["lm-eval", "run", "--model", "hf", "--device", "cpu", "--model_args", f"pretrained={MODEL}", *words]
    cli_evaluate()
    return {"seconds": time.perf_counter() - loaded[0]}


def describe(run):
    times = f"{run['seconds']:.1f} s after start-up, {run['whole']:.1f} s in all"
    if "engine" not in run:
        return times
    return f"{times}; the engine ran for {run['engine']:.1%} of the first, and the main thread for {run['own']:.1%}"


def share(folder, options):
    for name, words in commands(MODEL).items():
        if name in options.only:
            file = write_texts(folder / f"{name}.jsonl", 100 if name == "compare" else 200, 30)
            print(f"{name}: {describe(measure('watch_logitd', *words, file))}", flush=True)


def scale(folder, options):
    from tests.support.files import model_with_bos

    for name, words in commands(model_with_bos()).items():
        for rows in options.rows if name in options.only else ():
            file, output = write_texts(folder / "rows.jsonl", rows, 1), folder / f"{name}{rows}.{options.form}"
            run = measure("watch_logitd", *words, file, "--output", output)
            wall, cpu = (run[clock] / rows * 1e6 for clock in ("seconds", "cpu"))
            print(f"{name}, {rows:,} rows: {wall:.0f} µs a row, {cpu:.0f} of CPU; {run['mib']:.0f} MiB", flush=True)


def perplexity(folder, options):
    for rows, words in ((150, 30), (6, 700)):
        file = write_texts(folder / f"{rows}.jsonl", rows, words)
        run = measure("watch_logitd", *commands(MODEL)["perplexity"], file)
        scored = [json.loads(line) for line in file.with_suffix(".perplexity.jsonl").read_text().splitlines()]
        tokens, logprob = (sum(row[name] for row in scored) for name in ("token_count", "logprob"))
        print(f"{rows} texts, {tokens} tokens\n  logitd: {describe(run)}; logprob {logprob:.2f}")
        for dtype in options.dtypes:
            run = measure("watch_transformers", file, dtype)
            print(f"  transformers, {dtype}: {describe(run)}; logprob {run['logprob']:.2f}", flush=True)


def evaluate(options, flags):
    print(f"logitd: {describe(measure('watch_logitd', 'eval', MODEL, *flags))}", flush=True)
    for size in options.batch_sizes:
        print(f"hf, batch size {size}: {describe(measure('watch_hf', '--batch_size', size, *flags))}", flush=True)


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if sys.argv[1].startswith("watch_"):
        print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
        sys.exit()
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("what", choices=["share", "scale", "perplexity", "eval"])
    parser.add_argument("--only", nargs="+", default=list(commands("")), help="some of the file commands")
    parser.add_argument("--rows", nargs="+", type=int, default=[20_000, 200_000], help="for scale")
    parser.add_argument("--form", default="jsonl", choices=["jsonl", "csv", "parquet"], help="of the output")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"], help="for transformers")
    parser.add_argument("--batch-sizes", nargs="*", default=["1", "4", "16"], help="for hf")
    options, flags = parser.parse_known_args()
    if options.what == "eval":
        evaluate(options, flags)
    else:
        with tempfile.TemporaryDirectory() as folder:
            globals()[options.what](Path(folder), options)
