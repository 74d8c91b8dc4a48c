"""The report's plots. Each takes a bounded number of points, however long the run."""

import base64
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from srt.options import REJECTIONS
from srt.reporting.display import SCORE_BINS, WEIGHT_BINS, histogram
from srt.reporting.evaluation import Curves

_LABELS = {"ifd": "IFD", "rifd": "r-IFD"}
_COLOURS = {
    "kept": "#0072b2",
    "rows": "#0072b2",
    "selected": "#0072b2",
    "protected": "#56b4e9",
    "rejected": "#d55e00",
    "misaligned": "#d55e00",
    "decoys": "#777777",
    "outranked": "#cccccc",
    "too_easy": "#009e73",
    "too_hard": "#e69f00",
    "infeasible": "#f0e442",
    "not_improved": "#cc79a7",
    "vetoed": "#882255",
    "duplicate": "#999933",
    "suspect": "#88ccee",
    "corrected": "#661100",
    "unscorable": "#000000",
}
_TIME_POINTS = (8, 40)  # the fewest and the most
_ROWS_PER_POINT = 32
_SCATTER_POINTS = 1500

Groups = dict[str, pd.DataFrame]


class Plot(NamedTuple):
    title: str
    png: str  # in base64


def of_run(
    decisions: pd.DataFrame, steps: list[dict[str, Any]], teacher: dict[str, float], losses: Curves
) -> list[Plot]:
    points = np.clip(len(decisions) // _ROWS_PER_POINT, *_TIME_POINTS)
    width = -(-steps[-1]["step"] // points)
    decoys = pd.DataFrame(
        [(step["step"], *pair) for step in steps for pair in step["decoys"]], columns=["step", *_LABELS]
    )
    gate = pd.DataFrame([{"step": step["step"], **step["gate"]} for step in steps], dtype=float)
    decisions, decoys, gate = (
        each.assign(step=(each["step"] - 1) // width * width + 1) for each in (decisions, decoys, gate)
    )
    scored = decisions.dropna(subset="ifd")
    groups = _by_decision(scored) | ({"decoys": decoys} if len(decoys) else {})

    plots = [_plot("Evaluation loss", _losses, losses)] if losses else []
    plots += [
        _plot("What happened to the candidates", _reasons, decisions),
        *_score_plots(groups),
    ]
    if scored.empty:  # curation was off
        return plots
    plots += [_plot(f"{label} over time", _over_time, groups, name) for name, label in _LABELS.items()]
    plots.append(_plot("Bits per byte of the answers", _over_time, {"rows": scored}, "bits_per_byte"))
    if "power" in gate and gate["power"].notna().any():
        plots.append(_plot("How well the student tells junk", _gate, gate))
    if "kept" in groups and groups["kept"]["weight"].nunique() > 1:
        plots.append(_plot("Weights", _histograms, {"kept": groups["kept"]}, "weight", WEIGHT_BINS))
    if teacher:
        plots.append(_plot("The teacher's funnel", _funnel, teacher))
    return plots


def of_scores(scores: pd.DataFrame) -> list[Plot]:
    return _score_plots({"rows": scores.dropna(subset="ifd")})


def of_verdicts(verdicts: pd.DataFrame) -> list[Plot]:
    return _score_plots(_by_decision(verdicts.dropna(subset="ifd")))


def _by_decision(scored: pd.DataFrame) -> Groups:
    is_rejected = scored["reason"].isin(REJECTIONS)
    return {
        name: rows for name, rows in (("kept", scored[~is_rejected]), ("rejected", scored[is_rejected])) if len(rows)
    }


def _score_plots(groups: Groups) -> list[Plot]:
    names = [name for name in _LABELS if any(rows[name].notna().any() for rows in groups.values())]
    plots = [_plot(_LABELS[name], _histograms, groups, name, SCORE_BINS) for name in names]
    return plots + ([_plot("IFD against r-IFD", _scatter, groups)] if len(names) == 2 else [])


def _plot(title: str, draw: Callable[..., None], *data: Any) -> Plot:
    figure, file = Figure(figsize=(4.6, 2.9), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    draw(axes, *data)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_xlabel() == "step":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if len(axes.get_legend_handles_labels()[0]) > 1:
        figure.legend(loc="outside upper center", ncols=4, frameon=False, markerscale=2, fontsize=8)
    figure.savefig(file, format="png", dpi=130)
    return Plot(title, base64.b64encode(file.getvalue()).decode())


def _reasons(axes: Axes, decisions: pd.DataFrame) -> None:
    counts = decisions.groupby(["step", "reason"]).size().unstack(fill_value=0)
    shares = counts.div(counts.sum(axis=1), axis=0)
    width, bottom = np.diff(shares.index).min() if len(shares) > 1 else 1, np.zeros(len(shares))
    for reason in (name for name in _COLOURS if name in shares):
        axes.bar(shares.index, shares[reason], width, bottom, align="edge", color=_COLOURS[reason], label=reason)
        bottom += shares[reason].to_numpy()
    axes.set(xlabel="step", ylabel="share")


def _histograms(axes: Axes, groups: Groups, column: str, bins: np.ndarray) -> None:
    for name, rows in groups.items():
        shares = histogram(rows[column].dropna(), bins) / len(rows)
        axes.stairs(shares, bins, color=_COLOURS[name], label=name, linewidth=1.6)
    axes.set(xlabel=f"{_LABELS.get(column, column)} (the last bin holds all above)", ylabel="share")


def _scatter(axes: Axes, groups: Groups) -> None:
    for name, rows in reversed(groups.items()):
        points = rows.sample(min(len(rows), _SCATTER_POINTS), random_state=0)[list(_LABELS)].clip(upper=SCORE_BINS[-1])
        axes.scatter(points["ifd"], points["rifd"], s=7, alpha=0.5, linewidths=0, color=_COLOURS[name], label=name)
    axes.set(xlabel="IFD", ylabel="r-IFD")


def _over_time(axes: Axes, groups: Groups, column: str) -> None:
    for name, rows in groups.items():
        values = rows[column].clip(upper=SCORE_BINS[-1] if column in _LABELS else None).groupby(rows["step"])
        low, median, high = map(values.quantile, (0.1, 0.5, 0.9))
        axes.plot(median, color=_COLOURS[name], label=name, marker=".")
        axes.fill_between(median.index, low, high, color=_COLOURS[name], alpha=0.12, linewidth=0)
    if column in _LABELS:
        axes.set_ylim(0, 1.02 * SCORE_BINS[-1])
    axes.set(xlabel="step", ylabel="median, 10% and 90%")


def _gate(axes: Axes, gate: pd.DataFrame) -> None:
    means = gate.groupby("step").mean()
    axes.plot(means["power"], color=_COLOURS["kept"], marker=".")
    axes.set(xlabel="step", ylim=(0, None))
    axes.set_ylabel("power (it needs 2)", color=_COLOURS["kept"])
    right = axes.twinx()
    right.plot(means["junk_share"], color=_COLOURS["rejected"], marker=".")
    right.set_ylim(0, 1)
    right.set_ylabel("estimated junk share", color=_COLOURS["rejected"])
    right.spines["top"].set_visible(False)


def _losses(axes: Axes, curves: Curves) -> None:
    for name, losses in curves.items():
        colour = {"this run": _COLOURS["kept"], "baseline": _COLOURS["decoys"]}.get(name)
        axes.plot(list(losses), list(losses.values()), marker=".", color=colour, label=name.replace("$", r"\$"))
    axes.set(xlabel="step", ylabel="nats per token")


def _funnel(axes: Axes, teacher: dict[str, float]) -> None:
    stages = {name.replace("_", " "): teacher[name] for name in ("asked", "answered", "accepted", "trained_on")}
    axes.bar_label(axes.bar(list(stages), list(stages.values()), color=_COLOURS["kept"]), fmt="{:,.0f}")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
