"""The code in the README and the docs."""

import re
import shlex
from dataclasses import fields

import pytest
from helpers import ROOT, command, completions, lora, sft_config, toy_rows, trained, write_lines

from srt.options import CurationOptions

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.splitlines()[0])
def test_python_blocks(student, tmp_path, code):
    names = {"model": student, "args": sft_config(output_dir=str(tmp_path)), "data": completions(toy_rows(8))}
    exec(code, names)
    assert (tmp_path / "curation" / "decisions.jsonl").exists() or names["scored"]["ifd"]


def test_commands(student, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained(
        write_lines(tmp_path / "data.jsonl", toy_rows(8)), student, peft_config=lora(), output_dir="runs/demo"
    ).save_model()
    write_lines(tmp_path / "held_out.jsonl", [row | {"task": "toy"} for row in toy_rows(8, seed=1)])
    (tmp_path / "overrides.csv").write_text("index,decision\n0,drop\n")
    stand_ins = {"MODEL": student, "TEACHER": "scripted", "URL": server.options["teacher_base_url"]}
    lines = [
        shlex.split(line, comments=True)
        for block in blocks("sh")
        for line in block.splitlines()
        if line.startswith("srt ")
    ]
    for _, *arguments in lines:
        command(*(stand_ins.get(argument, argument) for argument in arguments))
    commands = {"score", "report", "export", "recycle", "perplexity", "generate", "judge", "compare", "merge"}
    assert {line[1] for line in lines} == commands


def test_every_option_is_documented():
    page = (ROOT / "docs/options.md").read_text()
    assert [each.name for each in fields(CurationOptions) if f"`{each.name}`" not in page] == []


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
