"""Compare timings saved by workloads.py: print a Markdown table, and draw the ratios. Needs matplotlib.

python benchmarks/chart.py docs/speed.svg logitd.json vLLM.json llama.cpp.json
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot, rcParams


def main(picture, own, *rivals):
    seconds = {Path(path).stem: json.loads(Path(path).read_text()) for path in (own, *rivals)}
    ours, *theirs = seconds.values()
    ratios = {name: min(rival[name] for rival in theirs if name in rival) / ours[name] for name in ours}
    print("| Workload |", " | ".join(seconds), "| Ratio |")
    for name, ratio in ratios.items():
        cells = (f"{times[name]:.2f}" if name in times else "cannot" for times in seconds.values())
        print(f"| {name} |", " | ".join(cells), f"| {ratio:.1f} |")
    print(f"Geometric mean: {statistics.geometric_mean(ratios.values()):.2f}")

    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.4), layout="constrained")
    names = sorted(ratios, key=ratios.get)
    bars = axes.barh(names, [ratios[name] - 1 for name in names], left=1, color="#2f6fb3")
    axes.bar_label(bars, [f"{ratios[name]:.1f}×" for name in names], padding=3)
    axes.set(xscale="log", xlabel=f"Times as fast as the faster of {' and '.join(list(seconds)[1:])} (log scale)")
    axes.set_xticks(ticks := [1, 3, 10, 30, 100], [f"{tick}×" for tick in ticks])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
