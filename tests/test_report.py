"""`srt report` and `srt export`."""

import csv
import shutil
from pathlib import Path

import pytest
from datasets import load_dataset
from helpers import PROMPT, Patient, command, kept, log, read_lines, sft_config, toy_rows, trained, write_lines
from playwright.sync_api import sync_playwright
from trl import SFTTrainer

from srt import Rewrite
from srt.data.files import write_rows

MARKUP = "</td><script>document.title = 'run'</script><img src=x> {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def run(student, tmp_path_factory):
    rows = [
        {"prompt": PROMPT.format(row["instruction"]), "completion": row["output"], "truth": row["truth"]}
        for row in toy_rows(64, spoiled=0.3)
    ]
    rows += [{"prompt": "=1+1 " + MARKUP, "completion": "", "truth": ""}]
    path = tmp_path_factory.mktemp("data") / "rows.csv"
    write_rows(rows, path)
    trainer = trained(
        path,
        student,
        keep_ratio=0.5,
        learning_rate=1e-3,
        teacher=lambda request: Rewrite(request.row["truth"]),
        callbacks=[Patient()],
    )
    return trainer, rows, Path(trainer.args.output_dir)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium isn't installed")
def test_the_page_in_a_browser(run):
    trainer, _, folder = run
    command("report", folder)
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((folder / "curation" / "report.html").as_uri())
        assert f"kept {len(kept(trainer))} of {len(log(trainer))} candidates" in page.inner_text("ul")
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 9
        page.fill("input", "DOCUMENT.title")
        (row,) = page.locator("tbody tr:visible").all_inner_texts()
        assert MARKUP in row and page.title() != "run" and len(requests) == 1


def test_a_run_in_progress(run, tmp_path):
    shutil.copytree(run[2] / "curation", tmp_path / "curation")
    decisions = tmp_path / "curation" / "decisions.jsonl"
    for content, expected in ((decisions.read_text()[:-20], "Rejected rows"), ("", "no decisions yet")):
        decisions.write_text(content)
        command("report", tmp_path)
        assert expected in (tmp_path / "curation" / "report.html").read_text()


@pytest.mark.parametrize("name, flags", [("scored.csv", ["--column_prefix", "srt_"]), ("scored.jsonl", ["--ifd_only"])])
def test_scores_can_be_reported(student, tmp_path, name, flags):
    data = write_lines(tmp_path / "rows.jsonl", [*toy_rows(9), {"instruction": MARKUP, "output": ""}])
    command("score", data, "--model", student, "--output", tmp_path / name, *flags)
    command("report", tmp_path / name)
    page = (tmp_path / f"{name}.html").read_text()
    assert "9 of 10 rows have scores" in page and "&lt;script&gt;" in page and "lives in" in page


def test_the_export_is_what_was_trained_on_and_trains_again(run, student):
    trainer, rows, folder = run
    command("export", folder)
    exported = load_dataset("csv", data_files=str(folder / "curation" / "curated.csv"), split="train")
    expected = sorted((each["index"], each["origin"]) for each in kept(trainer))
    assert [(row["curation_index"], row["curation_origin"]) for row in exported] == expected
    for row in exported:
        assert (
            row["completion"]
            == rows[row["curation_index"]]["truth" if row["curation_origin"] == "rewrite" else "completion"]
        )
    assert "rewrite" in exported["curation_origin"]
    assert SFTTrainer(student, sft_config(max_steps=1), train_dataset=exported).train().training_loss > 0


def test_rejected_rows_come_with_reasons_and_no_formulas(run):
    trainer, _, folder = run
    command("export", folder, "--rejected")
    rows = list(csv.DictReader((folder / "curation" / "rejected.csv").open(newline="")))
    assert len(rows) == sum(each["decision"] == "rejected" and each["origin"] == "original" for each in log(trainer))
    assert (rows[-1]["prompt"][:5], rows[-1]["curation_reason"]) == ("'=1+1", "unscorable")


def test_rows_first_drawn_in_a_later_epoch_are_exported(tmp_path):
    trainer = trained(toy_rows(7), dataloader_drop_last=True, num_train_epochs=4)
    command("export", trainer.args.output_dir, "--output", tmp_path / "out.jsonl")
    assert len(read_lines(tmp_path / "out.jsonl")) == len({each["index"] for each in kept(trainer)}) > 4
