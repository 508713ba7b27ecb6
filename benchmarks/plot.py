"""Plots the results of `cpu.py --json FILE`: `python benchmarks/plot.py FILE docs/cpu.svg`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"tpu-serve": "#1f6fb4", "llama.cpp": "#999999", "transformers": "#e0a030"}
TITLES = {
    "decode": "decode, 1 stream",
    "prefill": "prefill, 256 tokens",
    "decode-16": "decode, 16 streams",
    "decode-at-4000": "decode after 4,000 tokens",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    run = json.loads(arguments.figures.read_text())
    results, workloads = run["results"], run["workloads"]

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    figure, axes = plt.subplots(1, len(workloads), figsize=(10, 2.8), sharey=True, squeeze=False, layout="constrained")
    names = [name.replace(":", " ") for name in results]
    colours = [COLOURS[name.partition(":")[0]] for name in results]
    for axis, workload in zip(axes[0], workloads, strict=True):
        speeds = [by_workload[workload]["tokens_per_second"] for by_workload in results.values()]
        axis.bar_label(axis.barh(names, speeds, color=colours), fmt="%.0f", padding=2)
        axis.set(title=TITLES[workload], xlabel="tokens/s", xlim=(0, 1.15 * max(speeds)))
    axes[0, 0].invert_yaxis()
    figure.suptitle(f"Measured on {run['threads']} cores: {run['processor']}")
    figure.savefig(arguments.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
