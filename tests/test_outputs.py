"""Commands neither destroy a file nor lose work, and an export accounts for every row."""

import csv
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset, load_dataset
from helpers import command, kept, log, read_lines, tiny, tokenizer, toy_rows, trained, write_lines

import srt
from srt.data.files import load_data
from srt.kernels.tree import Query
from srt.scoring.scores import Scorer
from srt.scoring.student import Student
from srt.selection.overrides import fingerprint

ROWS = [row | {"=note": {"share": 0.3, str(place): 1}} for place, row in enumerate(toy_rows(40))]
ROWS[7]["weight"] = 0


@pytest.fixture(scope="module")
def stopped():
    """A run on rows in memory, which drew 16 of them and left one out."""
    return trained(ROWS, keep_ratio=0.5, max_steps=2, selection_policy="random")


@pytest.fixture
def run(stopped, tmp_path):
    return Path(shutil.copytree(stopped.args.output_dir, tmp_path / "run"))


def exported(run, *flags):
    command("export", run, "--output", run / "out.jsonl", *flags)
    return read_lines(run / "out.jsonl")


def test_an_export_accounts_for_every_row(stopped, run, capsys):
    assert [row["curation_index"] for row in exported(run)] == sorted(each["index"] for each in kept(stopped))
    assert "Of the run's 40 rows: 8 kept, 8 outranked, 1 faulty, 23 never drawn." in capsys.readouterr().err
    notes = [{"weight": None, "curation_index": index, "curation_origin": "original"} for index in range(40)]
    notes = [note | {"curation_fingerprint": fingerprint(row)} for row, note in zip(ROWS, notes, strict=True)]
    assert exported(run, "--sound") == [
        row | note for row, note in zip(ROWS, notes, strict=True) if "weight" not in row
    ]


def test_faults_are_told_from_doubts(stopped, run):
    decisions = log(stopped)
    was_kept, (doubted, vetoed, *_) = kept(stopped)[0], (each for each in decisions if each["reason"] == "outranked")
    doubted["reason"] = "suspect"
    vetoed |= {"reason": "vetoed", "cause": "rude", "evidence": 0.5}
    later = [was_kept | {"decision": "rejected", "reason": "corrected"}, vetoed | {"reason": "outranked"}]
    write_lines(run / "curation" / "decisions.jsonl", decisions + later)
    sound = {row["curation_index"] for row in exported(run, "--sound")}
    assert set(range(40)) - sound == {7, vetoed["index"], was_kept["index"]}
    (row,) = (row for row in exported(run, "--rejected") if row["curation_reason"] == "vetoed")
    assert (row["curation_cause"], row["curation_evidence"]) == ("rude", 0.5)


@pytest.mark.parametrize("name, kept_lines", [("steps", slice(1, None)), ("decisions", slice(5)), ("rows", slice(5))])
def test_incomplete_logs_are_refused(run, name, kept_lines):
    path = run / "curation" / f"{name}.jsonl"
    write_lines(path, read_lines(path)[kept_lines])
    with pytest.raises(SystemExit, match=f"incomplete: {name}.jsonl"):
        exported(run)


def test_a_run_with_no_copy_of_its_data_says_what_it_cannot_give(run, capsys):
    path = run / "curation" / "run.json"
    path.write_text(json.dumps({key: each for key, each in json.loads(path.read_text()).items() if key != "pool"}))
    assert len(exported(run, "--sound")) == 16 and "no copy of its data" in capsys.readouterr().err
    stream = trained(Dataset.from_list(toy_rows(12)).to_iterable_dataset(), max_steps=1, selection_policy="random")
    assert len(exported(Path(stream.args.output_dir), "--sound")) == 4 and "a stream" in capsys.readouterr().err


def test_an_export_trains_and_exports_again_but_not_over_itself(run, tmp_path):
    columns = exported(run)[0].keys()
    data = load_dataset("json", data_files=str(run / "out.jsonl"), split="train", cache_dir=str(tmp_path / "cache"))
    trained(data, max_steps=1, selection_policy="random", output_dir=str(run))
    with pytest.raises(SystemExit, match="overwrite"):
        exported(run)
    command("export", run)
    assert [row.keys() for row in read_lines(run / "curation" / "curated.jsonl")] == [columns] * 4


def test_a_spreadsheets_headers_stay_text(run):
    command("export", run, "--rejected", "--output", run / "out.csv")
    assert "'=note" in next(csv.reader((run / "out.csv").open()))


@pytest.mark.parametrize("name, suffix", [("export", ".jsonl"), ("score", ".csv"), ("report", ".html")])
def test_only_a_commands_own_output_is_replaced(run, untrained, tmp_path, name, suffix):
    output = tmp_path / f"out{suffix}"
    source = [write_lines(tmp_path / "rows.jsonl", toy_rows(2)), "--model", untrained] if name == "score" else [run]
    output.write_text("mine")
    with pytest.raises(SystemExit, match="--overwrite"):
        command(name, *source, "--output", output)
    assert output.read_text() == "mine"
    command(name, *source, "--output", output, "--overwrite")
    command(name, *source, "--output", output)
    output.write_text(output.read_text() + "reviewed")
    with pytest.raises(SystemExit, match="--overwrite"):
        command(name, *source, "--output", output)


@pytest.mark.parametrize("name, message", [("part-0.jsonl", "overwrite the input"), ("new.jsonl", "part of the input")])
def test_nothing_is_written_among_the_shards(tmp_path, name, message):
    write_lines(tmp_path / "part-0.jsonl", toy_rows(2))
    with pytest.raises(SystemExit, match=message):
        command("score", tmp_path, "--model", "no/such-model", "--output", tmp_path / name, "--overwrite")


def test_score_goes_on_where_it_stopped(untrained, tmp_path, monkeypatch, capsys):
    starts, score = [], Scorer.score

    def stopped_once(self, samples, reverse):
        starts.append(samples[0].index)
        if len(starts) == 3:
            raise KeyboardInterrupt
        return score(self, samples, reverse)

    data, output = write_lines(tmp_path / "rows.jsonl", ROWS[:10]), tmp_path / "out" / "scored.jsonl"
    monkeypatch.setattr("srt.scoring.dataset._CHUNK_ROWS", 4)
    expected = list(srt.score(untrained, data))
    monkeypatch.setattr(Scorer, "score", stopped_once)
    with pytest.raises(SystemExit):
        command("score", data, "--model", untrained, "--output", output)
    with output.with_name("scored.jsonl.progress").open("a") as file:
        file.write('\n{"cut short')
    command("score", data, "--model", untrained, "--output", output)
    assert starts == [0, 4, 8, 8] and list(load_data(output)) == expected and list(output.parent.iterdir()) == [output]
    assert expected[0]["=note"]["share"] == 0.3 and "Leaving `=note` unused" in capsys.readouterr().err


def test_a_command_that_can_use_no_row_fails(untrained, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"q": "red fox", "a": ""}])
    with pytest.raises(SystemExit, match=r"No row can be used.*empty_response"):
        command("score", data, "--model", untrained, "--output", tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


def test_a_row_that_cannot_fit_gets_a_status():
    model, rows = tiny(), [*toy_rows(3), {"instruction": "red fox", "output": "a fox " * 200}]

    def run_out(_, inputs):
        if inputs[0].numel() > 200:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(run_out)
    assert list(srt.score(model, rows, tokenizer())["status"]) == ["ok"] * 3 + ["out_of_memory"]


@pytest.mark.parametrize("kind, shape", [("llama", {}), ("mistral", {"sliding_window": 700})])
def test_a_long_row_is_scored_exactly_and_never_needs_a_square_of_memory(kind, shape):
    model = tiny(kind, initializer_range=0.2, max_position_embeddings=4096, **shape).eval()
    ids = random.Random(0).choices(range(4, 500), k=4096)
    query, student = Query.of(tuple(ids[:1]), tuple(ids[1:])), Student(model)
    with torch.profiler.profile(profile_memory=True) as profile:
        losses = student.losses([query])[query]
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4096**2 / 4
    with torch.no_grad():
        assert losses.mean() == pytest.approx(
            model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item(), abs=1e-4
        )
