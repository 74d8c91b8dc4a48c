"""Write api.md from the docstrings of the public names: `python docs/write_api.py`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import srt
from srt.options import CurationOptions

PAGE = Path(__file__).with_name("api.md")
_ORDER = ("SRTTrainer", "SRTCallback", "SRTConfig", "score")
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n", re.MULTILINE)
_INTRODUCTION = """\
<!-- Written by docs/write_api.py. Edit the docstrings, and run that. -->
# API reference

Each name is imported from `srt`. The *student* is the model being trained, and the *gate* is the set of checks that a
row must pass. [Method](method.md) defines IFD and r-IFD."""


def page() -> str:
    names = [*_ORDER, *(name for name in srt.__all__ if name not in _ORDER)]
    return "\n\n".join([_INTRODUCTION, *(block for name in names for block in _entry(name))]) + "\n"


def _entry(name: str) -> Iterator[str]:
    public = getattr(srt, name)
    (definition,) = ast.parse(inspect.getsource(public)).body
    methods = {each.name: each for each in definition.body if isinstance(each, ast.FunctionDef)}
    called = methods.get("__init__") or methods.get("__call__") or definition
    docstring = ast.get_docstring(definition) or ast.get_docstring(called)
    if not docstring:
        raise ValueError(f"`{name}` is public, so it needs a docstring.")
    yield f"## {name}"
    if isinstance(called, ast.FunctionDef):
        yield _signature(name, _parameters(called), called.returns)
    elif "Attributes:" not in docstring and (declared := _declared_fields(definition)):
        yield _signature(name, declared, None)
    yield from _prose(docstring)
    if public is srt.SRTConfig:  # its fields describe themselves, as flags
        yield "\n".join(f"- `{each.name}`: {each.metadata['help']}" for each in fields(CurationOptions))


def _parameters(function: ast.FunctionDef) -> list[str]:
    """As the source has them. A live signature would spell out other libraries' types, which change with them."""
    parameters = re.split(r", (?![^\[]*\])", ast.unparse(function.args))
    return [each.replace("=", " = ", 1) for each in parameters if each not in ("self", "/")]


def _declared_fields(definition: ast.ClassDef) -> list[str]:
    declared = (each for each in definition.body if isinstance(each, ast.AnnAssign))
    return [re.sub(r" = _.*", " = ...", ast.unparse(each)) for each in declared]


def _signature(name: str, parameters: list[str], returns: ast.expr | None) -> str:
    result = f" -> {ast.unparse(returns)}" if returns and ast.unparse(returns) != "None" else ""
    return "\n".join(["```py", f"{name}(", *(f"    {each}," for each in parameters), f"){result}", "```"])


def _prose(docstring: str) -> Iterator[str]:
    summary, *sections = _SECTION.split(docstring)
    yield summary.strip()
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        text = re.sub(r"\n +", " ", textwrap.dedent(indented).strip())
        yield f"**{'Arguments' if title == 'Args' else title}**"
        yield re.sub(r"^([*\w]+): ", r"- `\1`: ", text, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(page())
