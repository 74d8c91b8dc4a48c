from collections import Counter
from pathlib import Path

import pytest
import wandb
import wandb_files
from helpers import Patient, curated, log, sft_config, toy_rows, trained, write_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from srt import Rewrite, SRTTrainer

ROWS = [row | {"topic": "ab"[place % 2]} for place, row in enumerate(toy_rows(64, spoiled=0.3))]


@pytest.fixture
def finish(tmp_path, monkeypatch):
    """Ends the offline run, and gives its folder."""
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))

    def finish():
        folder = Path(wandb.run.dir).parent
        wandb.finish()
        wandb.teardown()
        return folder

    yield finish
    wandb.finish()
    wandb.teardown()


@pytest.mark.parametrize("log_samples", [False, True])
def test_a_run_can_be_read_back(student, finish, log_samples):
    trainer = trained(
        ROWS,
        student,
        report_to="wandb",
        logging_steps=2,
        keep_ratio=0.5,
        select_within="topic",
        learning_rate=1e-3,
        teacher=lambda request: Rewrite(request.row["truth"]),
        callbacks=[Patient()],
        log_samples=log_samples,
    )
    run = finish()
    history = wandb_files.history(run)
    lines = [line for line in history if "curation/keep_rate" in line]
    assert [line["train/global_step"] for line in lines] == [2, 4, 6, 8]
    for line in lines:
        decisions = [each["decision"] for each in log(trainer) if 0 <= line["train/global_step"] - each["step"] < 2]
        assert line["curation/keep_rate"] == pytest.approx(decisions.count("kept") / len(decisions))
        for score in ("ifd", "rifd"):
            assert all(
                sum(line[f"scores/{score}_{name}.values"]) == decisions.count(name) for name in ("kept", "rejected")
            )
            assert line[f"scores/{score}_decoys.bins"] == lines[0]["scores/ifd_kept.bins"]
    assert lines[-1].keys() >= {
        "curation/misaligned",
        "curation/effective_sample_size",
        "curation/length_correlation",
        "curation/weights.values",
        "gate/threshold",
        "gate/power",
        "gate/junk_share",
        "groups/keep_rate_a",
        "scores/ifd_kept_median",
        "scores/bits_per_byte",
        "scores/response_perplexity",
        "cost/scoring_share",
        "cost/tokens_skipped",
        "teacher/trained_on",
        "teacher/latency",
        "teacher/budget_left",
    }
    assert not any(key.startswith("train/curation") for line in history for key in line)
    assert ("response" in wandb_files.table(run, "samples/rejected")[0]) == log_samples
    assert wandb_files.table(run, "samples/rewrites")[0]["verdict"] == "accepted"
    assert len(wandb_files.table(run, "scores/scatter_kept")) == 32
    assert any(b"lives in" in path.read_bytes() for path in run.rglob("*") if path.is_file()) == log_samples


def test_keywords_reach_the_config_and_causes_the_charts(student, finish, tmp_path):
    marks = write_lines(tmp_path / "marks.jsonl", [{"index": 0, "decision": "drop"}])
    words = {1: "too short", 2: f"it says that {ROWS[2]['output']}"}
    options = {"keep_ratio": 0.5, "overrides_file": marks, "rules": [lambda sample: words.get(sample.index)]}
    trainer = SRTTrainer(student, sft_config(report_to="wandb", logging_steps=8), train_dataset=ROWS, **options)
    trainer.train()
    assert (wandb.config["keep_ratio"], wandb.config["curation_mode"]) == (0.5, "filter")
    run = finish()
    (line,) = (line for line in wandb_files.history(run) if "curation/keep_rate" in line)
    causes = Counter(each["cause"] for each in log(trainer))
    charts = {key.removeprefix("causes/"): value * 64 for key, value in line.items() if key.startswith("causes/")}
    assert charts["unrelated"] == causes["unrelated"] > 0 and charts["override"] == charts["too_short"] == 1
    assert not any("lives" in name for name in charts)
    assert {"unrelated", "override", "too short"} <= {
        row["cause"] for row in wandb_files.table(run, "samples/rejected")
    }


def test_alerts(student, finish):
    trained(
        toy_rows(300),
        report_to="wandb",
        per_device_train_batch_size=16,
        learning_rate=0.0,
        reflect_on=["vetoed"],
        policy=lambda rows: [1.0] + [None] * (len(rows) - 1),
        teacher=lambda _: 1 / 0,
    )
    titles = [record.alert.title for record in wandb_files.records(finish()) if record.HasField("alert")]
    assert sorted(titles) == ["The gate stands down", "The keep rate has collapsed", "The teacher keeps failing"]


def test_a_resumed_run_keeps_its_id(finish, tmp_path):
    options = {"report_to": "wandb", "output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 2}
    trained(ROWS[:16], **options)
    first = wandb.run.id
    finish()
    curated(ROWS[:16], **options).train(str(tmp_path / "checkpoint-2"))
    assert wandb.run.id == first


def test_a_failure_never_stops_training(finish, monkeypatch, capsys):
    monkeypatch.setattr(wandb.Run, "log", lambda *_, **__: 1 / 0)
    assert trained(ROWS[:16], report_to="wandb", logging_steps=1).state.global_step == 4
    assert capsys.readouterr().err.count("Weights & Biases failed") == 1


def test_other_trackers_get_the_scalars_and_the_console_does_not(capsys):
    trainer = trained(ROWS[:16], report_to="tensorboard", logging_steps=1, keep_ratio=0.5)
    events = EventAccumulator(str(next(Path(trainer.args.output_dir).rglob("events.*")))).Reload()
    assert [each.value for each in events.Scalars("train/curation/keep_rate")] == [0.5, 0.5]
    assert "keep_rate" not in capsys.readouterr().out
