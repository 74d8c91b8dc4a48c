"""What a run says about itself: on the console, in the report and on the model card."""

import re
from pathlib import Path

import pytest
from helpers import Patient, command, completions, curated, kept, log, lora, sft_config, toy_rows, trained
from huggingface_hub import ModelCard
from trl import SFTTrainer

from srt import Rewrite, SRTCallback
from srt.evaluation.comparison import Examiner
from srt.options import ColumnOptions
from srt.reporting.evaluation import loss_curves
from srt.reporting.folder import RunFolder

ROWS = toy_rows(40, spoiled=0.25)


def true_answer(request):
    return Rewrite(request.row["truth"])


def test_rows_count_once_over_several_epochs(student, capsys):
    options = {"num_train_epochs": 3, "learning_rate": 1e-3, "logging_steps": 10, "disable_tqdm": False}
    trainer = trained(ROWS, student, teacher=true_answer, callbacks=[Patient()], **options)
    originals = {each["index"] for each in kept(trainer) if each["origin"] == "original"}
    sentence = (
        f"Kept {len(originals)} of 40 distinct rows ({len(originals) / 40:.0%}). Rejected: {40 - len(originals)} mis"
    )
    console = capsys.readouterr()
    command("report", trainer.args.output_dir)
    assert sentence in console.err and sentence in Path(trainer.args.output_dir, "curation/report.html").read_text()
    assert re.search(r"keep rate \d+%", console.err) and "'kept': " in console.out
    for step in log(trainer, "steps"):
        funnel = [step["teacher"][name] for name in ("asked", "answered", "accepted", "trained_on")]
        assert funnel == sorted(funnel, reverse=True)
    assert 0 < funnel[-1] < sum(each["origin"] == "rewrite" for each in kept(trainer))


def test_the_card_has_counts_and_the_teachers_name_and_nothing_private(student, server, tmp_path, monkeypatch):
    monkeypatch.setenv("SRT_TEACHER_API_KEY", "sk-private")
    trainer = trained(
        ROWS,
        student,
        peft_config=lora(),
        rules=[lambda sample: sample.response if sample.index == 0 else None],
        save_strategy="epoch",
        **server.options,
    )
    folder = Path(trainer.args.output_dir)
    trainer.save_model(str(tmp_path / "elsewhere"))
    trainer.create_model_card()
    trainer.save_model()
    command("merge", folder, "--output", tmp_path / "merged")
    for place in (folder, folder / "checkpoint-10", tmp_path / "elsewhere", tmp_path / "merged"):
        text = ModelCard.load(place / "README.md").text
        assert text.count("## Data curation") == 1 and "of 40 distinct rows" in text and "1 vetoed" in text
        assert f"Teacher: `{server.options['teacher_model']}`" in text
        assert not re.search(r"lives in|say more|127\.0\.0\.1|localhost|sk-private", text)


def test_a_card_keeps_what_its_owner_wrote(student, tmp_path):
    (tmp_path / "README.md").write_text("# Mine\n")
    trainer = SFTTrainer(student, sft_config(output_dir=str(tmp_path)), train_dataset=completions(ROWS[:8]))
    trainer.add_callback(SRTCallback(trainer, teacher=true_answer))
    trainer.train()
    trainer.save_model()
    text = (tmp_path / "README.md").read_text()
    assert text.startswith("# Mine\n") and "of 8 distinct rows" in text and "the function `true_answer`" in text


def test_the_report_shows_evaluation_loss_and_the_baseline(student, tmp_path):
    held_out = completions(toy_rows(8, seed=1))
    options = {"eval_dataset": held_out, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 4}
    for folder, mode in ((tmp_path, "filter"), (tmp_path / "baseline", "off")):
        trainer = curated(completions(ROWS), student, output_dir=str(folder), curation_mode=mode, **options)
        trainer.train()
        trainer.save_model()
    comparison = Examiner(held_out, ColumnOptions(), max_new_tokens=2).compare(str(tmp_path), str(folder))
    comparison.save(tmp_path / "curation" / "comparison.json")
    losses = {each["step"]: each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each}
    curves = loss_curves(RunFolder.of(tmp_path))
    assert list(curves["this run"]) == [2, 4] and curves["baseline"] == pytest.approx(losses)
    command("report", tmp_path)
    page = (tmp_path / "curation" / "report.html").read_text()
    assert "Evaluation loss" in page and comparison.verdict in page and "rows trained" in page
