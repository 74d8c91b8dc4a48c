"""What a run's folder says about the model: its evaluation loss, and how it compares with a baseline."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from srt.reporting.folder import BASELINE, COMPARISON, RunFolder

Curves = dict[str, dict[int, float]]  # by name, then by step


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Compared:
    verdict: str
    measures: Table
    spending: Table


def loss_curves(folder: RunFolder) -> Curves:
    curves = _curves(folder, "this run")
    baseline = RunFolder.of(folder.path.resolve().parent / BASELINE)
    if curves and (saved := _comparison(folder)) and baseline.description().get("run") in _runs(saved):
        curves |= _curves(baseline, "baseline")
    return curves


def compared(folder: RunFolder) -> Compared | None:
    if not (saved := _comparison(folder)):
        return None
    sides, own = (saved["a"], saved["b"]), folder.description()["run"]
    names = ["this run" if side["run"] == own else Path(side["model"]).name for side in sides]
    groups = {"": saved["overall"]} | {f"{name}: ": each for name, each in saved["groups"].items()}
    measures = [
        [
            prefix + measure,
            f"{each['rows']:,}",
            *(f"{each[side]:.4f}" for side in ("a", "b")),
            f"{each['difference']:+.4f}",
            f"{each['low']:+.4f} to {each['high']:+.4f}",
            "yes" if each["is_measurable"] else "no",
        ]
        for prefix, differences in groups.items()
        for measure, each in differences.items()
    ]
    spent = [side["spending"] or {} for side in sides]
    spending = [[name.replace("_", " "), *(_amount(each.get(name)) for each in spent)] for name in spent[0] | spent[1]]
    return Compared(
        saved["verdict"],
        Table(["measure", "rows", *names, "difference", "95% interval", "measurable"], measures),
        Table(["spent", *names], spending),
    )


def _comparison(folder: RunFolder) -> dict[str, Any] | None:
    path = folder.path / COMPARISON
    saved = json.loads(path.read_text()) if path.exists() else None
    return saved if saved and folder.description()["run"] in _runs(saved) else None


def _runs(comparison: dict[str, Any]) -> list[str]:
    return [run for side in ("a", "b") if (run := comparison[side]["run"])]


def _curves(folder: RunFolder, owner: str) -> Curves:
    curves: Curves = {}
    for step, key, loss in folder.description().get("evaluations", ()):
        data = key.removeprefix("eval").removesuffix("loss").strip("_")  # a name, where there are several sets
        curves.setdefault(f"{owner}: {data}" if data else owner, {})[step] = loss
    return curves


def _amount(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"
