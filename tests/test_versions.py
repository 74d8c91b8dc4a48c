"""The ranges that the package declares, and the versions that it is tested with."""

import tomllib

from helpers import ROOT
from packaging.requirements import Requirement
from packaging.version import Version

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [
    line for name, lines in PROJECT["optional-dependencies"].items() if name not in ("all", "dev") for line in lines
]
RANGES = {each.name.lower(): each.specifier for each in map(Requirement, PROJECT["dependencies"] + EXTRAS)}


def pins(name):
    lines = (ROOT / name).read_text().lower().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


def test_only_trl_and_transformers_are_capped():
    capped = {name for name, bounds in RANGES.items() if any(bound.operator != ">=" for bound in bounds)}
    assert capped == {"transformers", "trl"}


def test_every_dependency_has_a_tested_version_in_its_range():
    tested = pins("constraints.txt")
    assert [name for name, bounds in RANGES.items() if tested[name] not in bounds] == []


def test_the_floors_that_are_tested_are_those_declared():
    tested = pins("constraints-floors.txt")
    for name in ("accelerate", "pandas", "peft", "transformers", "trl"):
        assert [Version(bound.version) for bound in RANGES[name] if bound.operator == ">="] == [Version(tested[name])]
