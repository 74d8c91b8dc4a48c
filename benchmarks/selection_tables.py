"""The tables and the plot of the selection benchmark."""

from collections import Counter, defaultdict
from statistics import fmean

import common
from matplotlib.figure import Figure

GOOD = ("clean", "fitting")


def counts(runs, kinds=None):
    """Reasons, summed over runs and over the given kinds of row."""
    chosen = (reasons for run in runs for kind, reasons in run["kinds"].items() if kinds is None or kind in kinds)
    return sum(map(Counter, chosen), Counter())


def share(reasons, reason):
    return reasons[reason] / max(1, reasons.total())


def junk_trained(runs):
    return 1 - counts(runs, GOOD)["selected"] / counts(runs)["selected"]


def spread(runs, key):
    values = [run[key] for run in runs]
    return f"{fmean(values):.3f}" + (f" ({min(values):.3f}–{max(values):.3f})" if len(values) > 1 else "")


def print_tables(results, names):
    groups = defaultdict(list)  # a run's seeds together
    for name in names:
        if run := results.get(name):
            groups[name[:-2] if name[-2] == "-" else name].append(run)
    curated = {name: runs for name, runs in groups.items() if "kinds" in runs[0]}

    common.table(
        [
            "Run",
            "Seeds",
            "Junk in pool",
            "Junk trained",
            "Places filled",
            "Clean called misaligned",
            "Tokens",
            "Seconds",
        ],
        [
            [
                name,
                len(runs),
                f"{1 - counts(runs, GOOD).total() / counts(runs).total():.1%}",
                f"{junk_trained(runs):.1%}",
                f"{counts(runs)['selected'] / sum(run['places'] for run in runs):.0%}",
                f"{share(counts(runs, GOOD), 'misaligned'):.1%}",
                *(round(fmean(run[key] for run in runs)) for key in ("tokens", "seconds")),
            ]
            for name, runs in curated.items()
        ],
    )
    evaluated = {name: runs for name, runs in groups.items() if "loss_rows" in runs[0]}
    common.table(
        ["Run", "Loss over tokens", "Loss over rows", "Seconds"],
        [
            [name, spread(runs, "loss_tokens"), spread(runs, "loss_rows"), round(runs[0]["seconds"])]
            for name, runs in evaluated.items()
        ],
    )
    common.table(
        ["Run", "Each kind: trained on / misaligned / rows"],
        [
            [
                name,
                "; ".join(
                    f"{kind} {(each := counts(runs, [kind]))['selected']}/{each['misaligned']}/{each.total()}"
                    for kind in sorted(runs[0]["kinds"])
                ),
            ]
            for name, runs in curated.items()
            if len(runs[0]["kinds"]) > 1
        ],
    )
    for run in groups.get("clean-dolly", []):
        overall = share(counts([run]), "selected")
        mix = {name: Counter(reasons) for name, reasons in run["categories"].items()}
        common.table(
            ["Category", "Rows", "Share kept"],
            [[name, each.total(), f"{share(each, 'selected') / overall:.2f}"] for name, each in mix.items()],
        )
    plot(
        {name.split("-")[-1]: runs for name, runs in groups.items() if name.startswith("noisy-alpaca")},
        results.folder / "selection.png",
    )


def plot(arms, path):
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    measures = {
        "Junk among the rows trained on (%)": lambda run: 100 * junk_trained([run]),
        "Held-out loss, mean over tokens": lambda run: run["loss_tokens"],
        "Held-out loss, mean over rows": lambda run: run["loss_rows"],
    }
    for axes, (title, measure) in zip(figure.subplots(1, 3, sharey=True), measures.items(), strict=True):
        for arm, runs in reversed(arms.items()):
            axes.plot(
                [measure(run) for run in runs],
                [arm] * len(runs),
                "o",
                color="C0" if arm == "calibrated" else "gray",
                alpha=0.7,
            )
        axes.set_title(title, fontsize=10)
        axes.grid(axis="y", alpha=0.3)
    figure.savefig(path, dpi=100)
