"""`python -m benchmarks [name ...]` prints Markdown tables. With no name it runs everything."""

import argparse
import platform
from importlib.metadata import version

import torch

from benchmarks import cases, coverage, detection, generative, machine, resampling, scaling, stock
from benchmarks.measure import compare, print_table

STUDIES = {
    **scaling.STUDIES,
    **resampling.STUDIES,
    **coverage.STUDIES,
    **stock.STUDIES,
    **detection.STUDIES,
    **generative.STUDIES,
}
PACKAGES = [
    "torch",
    "numpy",
    "torchmetrics",
    "scipy",
    "scikit-learn",
    "faiss-cpu",
    "pytorch-metric-learning",
    "torcheval",
    "jiwer",
    "sacrebleu",
    "rouge-score",
]


def as_factor(ratio):
    return f"{ratio:.1f}x" if ratio >= 1 else f"{ratio:.2f}x"


def beside_peers(names, repeats, ratios):
    yield "Work", "Ours", "Fastest peer", "Its time, memory", "Ratio", "Target", "Other peers", "Ours / bare product"
    for name in names:
        case, timings = cases.find(name), compare(cases.find, name, repeats)
        ours, peer = timings["ours"], min(case.peers, key=lambda side: timings[side].seconds)
        ratios[f"{case.title} ({peer})"] = ratio = timings[peer].seconds / ours.seconds
        shown = [f"{timings[side].seconds:.3g} s, {timings[side].megabytes:,.0f} MB" for side in ("ours", peer)]
        target = "" if case.target is None else f"{case.target:.3g}x" + ", missed" * (ratio < case.target)
        floor = f"{ours.seconds / timings['floor'].seconds:.2f}" if case.floor else ""
        others = [f"{side} {as_factor(timings[side].seconds / ours.seconds)}" for side in case.peers if side != peer]
        yield case.title, shown[0], peer, shown[1], as_factor(ratio), target, ", ".join(others), floor


def draw(ratios, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.3 * len(ratios) + 0.8), layout="constrained")
    ax = figure.subplots()
    colours = ["#3f51b5" if ratio >= 1 else "#c62828" for ratio in ratios.values()]
    ax.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    for row, ratio in enumerate(ratios.values()):
        ax.annotate(as_factor(ratio), (max(ratio, 1), row), (4, 0), textcoords="offset points", va="center")
    ax.set(xscale="log", xlabel="The peer's time over ours", ylim=(len(ratios) - 0.4, -0.6))
    ax.set(xlim=(0.8 * min(1, *ratios.values()), 1.6 * max(1, *ratios.values())))
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.xaxis.set_minor_formatter("")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main():
    known = [*cases.CASES, *STUDIES]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=f"names: {' '.join(known)}")
    parser.add_argument("names", nargs="*", default=known)
    parser.add_argument("--repeats", type=int, default=3, help="turns of each side, of which the median counts")
    parser.add_argument("--chart", help="where to save a picture of the ratios")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark {sorted(unknown)}; the names are {' '.join(known)}")
    print(f"{machine.processor()}, {torch.get_num_threads()} threads, ", end="")
    if any(name == "backends" or (name in cases.CASES and cases.CASES[name].uses_faiss) for name in arguments.names):
        print(f"FAISS's BLAS kernel: {machine.best_for_faiss()[0]}, ", end="")
    print(f"Python {platform.python_version()}, " + ", ".join(f"{name} {version(name)}" for name in PACKAGES) + "\n")
    ratios = {}
    if names := [name for name in arguments.names if name in cases.CASES]:
        print_table(beside_peers(names, arguments.repeats, ratios))
    if ratios and arguments.chart:
        draw(ratios, arguments.chart)
    for name in filter(STUDIES.__contains__, arguments.names):
        print(f"{name}: {STUDIES[name].__doc__}\n")
        print_table(STUDIES[name](arguments.repeats))


if __name__ == "__main__":
    main()
