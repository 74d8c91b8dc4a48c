"""A run that version 0.1.0 left unfinished: killed at step 7, with a checkpoint at step 4. Its rows are toy rows."""

import shutil

import pytest
from helpers import ROOT, Patient, command, curated, kept, log, lora, read_lines, tokenizer

from srt import Rewrite


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/run_0.1.0", tmp_path / "run")


def resume(run, student, teacher, **changes):
    settings = {"learning_rate": 1e-3, "num_train_epochs": 2, "peft_config": lora(), "callbacks": [Patient()]}
    trainer = curated(
        read_lines(run / "rows.jsonl"), student, output_dir=str(run), teacher=teacher, **settings | changes
    )
    trainer.train(resume_from_checkpoint=True)
    return trainer


def test_it_reports_and_exports_as_it_is(run):
    decisions = read_lines(run / "curation/decisions.jsonl")
    command("report", run)
    command("export", run)
    assert f"of {len(decisions)} candidates" in (run / "curation/report.html").read_text()
    exported = {row["curation_index"] for row in read_lines(run / "curation/curated.jsonl")}
    assert exported == {each["index"] for each in decisions if each["decision"] == "kept"}


def test_it_resumes_without_paying_again(run, student):
    before, asked = read_lines(run / "curation/decisions.jsonl"), []
    paid = {each["index"] for each in read_lines(run / "curation/rewrites.jsonl")}
    trainer = resume(run, student, lambda request: asked.append(request.index) or Rewrite(request.row["truth"]))

    assert len(paid) >= 3 and asked and not paid & set(asked)
    assert paid <= {each["index"] for each in kept(trainer) if each["origin"] == "rewrite"}
    assert [each for each in log(trainer) if each["step"] <= 4] == [each for each in before if each["step"] <= 4]
    assert [each["step"] for each in log(trainer, "steps")] == list(range(1, 21))
    command("report", run)
    command("export", run, "--sound")
    assert len(read_lines(run / "curation/sound.jsonl")) >= 38


def test_another_tokenizer_is_still_refused(run, student):
    words = tokenizer()
    words.add_tokens(["unicorn"])
    with pytest.raises(ValueError, match="the tokenizer has changed"):
        resume(run, student, None, words=words)
