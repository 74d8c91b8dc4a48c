"""`overrides_file`, in training and in `srt export`."""

import csv
from pathlib import Path

import pytest
from datasets import Dataset
from helpers import Patient, command, curated, kept, log, read_lines, toy_rows, trained, write_lines

from srt import Rewrite
from srt.selection.overrides import Overrides

ROWS = toy_rows(48, spoiled=0.25)
SPOILED, SOUND = ([place for place, row in enumerate(ROWS) if row["spoiled"] == flag] for flag in (True, False))


def marks_file(folder, marks):
    return write_lines(folder / "marks.jsonl", [{"index": index, "decision": word} for index, word in marks.items()])


def outcomes(trainer, index):
    return {(each["origin"], each["reason"], each["cause"]) for each in log(trainer) if each["index"] == index}


def true_answer(request):
    return Rewrite(request.row["truth"], corrects=True)


@pytest.fixture(scope="module")
def run(student):
    trainer = trained(ROWS, student, learning_rate=1e-3, teacher=true_answer, callbacks=[Patient()])
    return Path(trainer.args.output_dir), trainer


@pytest.mark.parametrize("options", [{}, {"keep_ratio": 0.25, "max_ifd": 0.9}], ids=["late checks", "early checks"])
def test_a_mark_beats_every_check_rule_and_ranking(student, tmp_path, options):
    rows = [row | {"safe": place == SOUND[0]} for place, row in enumerate(ROWS)]
    rows += [rows[SOUND[1]], rows[0] | {"instruction": "red fox " * 200}]
    marks = dict.fromkeys([*SPOILED, SOUND[2], 48, 49], "keep") | {SOUND[0]: "drop"}
    trainer = trained(
        rows,
        student,
        overrides_file=marks_file(tmp_path, marks),
        rules=[lambda sample: "banned" if sample.index == SOUND[2] else None],
        protect_column="safe",
        drop_duplicates=True,
        learning_rate=1e-3,
        **options,
    )
    for index in (*SPOILED, SOUND[2], 48):
        assert outcomes(trainer, index) == {("original", "protected", "override")}
    assert outcomes(trainer, SOUND[0]) == {("original", "vetoed", "override")}
    assert outcomes(trainer, 49) == {("original", "unscorable", "response_truncated")}  # it has nothing to train on
    assert all(each["weight"] == 1 for each in kept(trainer))


def test_the_teacher_never_sees_a_marked_row(student, tmp_path):
    asked = []
    trained(
        ROWS,
        student,
        overrides_file=Path(marks_file(tmp_path, {SPOILED[0]: "keep", SPOILED[1]: "drop"})),
        teacher=lambda request: asked.append(request.index),
        reflect_on=["misaligned", "vetoed", "suspect"],
        num_train_epochs=2,
        learning_rate=1e-3,
    )
    assert asked and not set(asked) & set(SPOILED[:2])


def test_marks_given_on_resuming_beat_earlier_rewrites(student, tmp_path, capsys):
    options = {"output_dir": str(tmp_path), "num_train_epochs": 2, "save_strategy": "epoch", "learning_rate": 1e-3}
    first = trained(ROWS, student, teacher=true_answer, callbacks=[Patient()], **options)
    keep, drop, *_ = (each["index"] for each in kept(first) if each["origin"] == "rewrite")
    marks = marks_file(tmp_path, {keep: "keep", drop: "drop"})
    second = curated(ROWS, student, teacher=true_answer, overrides_file=marks, **options)
    capsys.readouterr()
    second.train(str(tmp_path / "checkpoint-12"))
    later = {each["index"]: each["origin"] for each in kept(second) if each["step"] > 12}
    assert later[keep] == "original" and drop not in later and "of 48 distinct rows" in capsys.readouterr().err
    command("export", tmp_path)
    origins = {row["curation_index"]: row["curation_origin"] for row in read_lines(tmp_path / "curation/curated.jsonl")}
    assert origins[keep] == "original" and drop not in origins


def test_an_export_obeys_marks(run, tmp_path):
    folder, trainer = run
    rewritten, other, *_ = (each["index"] for each in kept(trainer) if each["origin"] == "rewrite")
    dropped = kept(trainer)[0]["index"]
    flags = "--overrides_file", marks_file(tmp_path, {rewritten: "keep", other: "drop", dropped: "drop"})
    command("export", folder, "--output", tmp_path / "kept.jsonl", *flags)
    command("export", folder, "--output", tmp_path / "rejected.jsonl", "--rejected", *flags)
    exported, rejected = (
        {row["curation_index"]: row for row in read_lines(tmp_path / name)} for name in ("kept.jsonl", "rejected.jsonl")
    )
    assert exported[rewritten]["output"] == ROWS[rewritten]["output"] and not {other, dropped} & exported.keys()
    causes = {index: (row["curation_reason"], row["curation_cause"]) for index, row in rejected.items()}
    assert causes[other] == causes[dropped] == ("vetoed", "override") and rewritten not in causes
    assert ("misaligned", "unrelated") in causes.values()
    with pytest.raises(SystemExit, match="overwrite the input"):
        command("export", folder, "--output", flags[1], "--overwrite", *flags)


def test_a_row_that_was_never_drawn_can_be_marked(tmp_path):
    trainer = trained(ROWS, max_steps=1, curation_mode="off")
    undrawn = min(set(range(48)) - {each["index"] for each in log(trainer)})
    marks, output = marks_file(tmp_path, {undrawn: "keep"}), tmp_path / "out.jsonl"
    command("export", trainer.args.output_dir, "--overrides_file", marks, "--output", output)
    indices = [row["curation_index"] for row in read_lines(output)]
    assert len(indices) == 5 and undrawn in indices


@pytest.mark.parametrize("flag, column", [("--rejected", "curation_decision"), ("--sound", "Decision ")])
def test_an_export_edited_in_a_spreadsheet_serves_for_the_same_data_only(run, tmp_path, flag, column):
    path = tmp_path / "reviewed.csv"
    command("export", run[0], flag, "--column_prefix", "curation_", "--output", path)
    rows = [{"index": "7"} | row | {column: ""} for row in csv.DictReader(path.open())][::-1]
    rows[0][column], rows[1][column] = " Keep", "DROP "
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0].keys(), *(row.values() for row in rows)])
    options = {"overrides_file": str(path), "curation_mode": "off"}
    for data, steps in ((ROWS, -1), (Dataset.from_list(ROWS).to_iterable_dataset(), 12)):
        decisions = log(trained(data, max_steps=steps, **options))
        marked = {each["index"]: each["reason"] for each in decisions if each["cause"] == "override"}
        assert marked == {int(rows[0]["curation_index"]): "protected", int(rows[1]["curation_index"]): "vetoed"}
    with pytest.raises(ValueError, match="made on other data"):
        trained(ROWS[::-1], **options)
    with pytest.raises(SystemExit, match="made on other data"):
        command("export", trained(ROWS[::-1], curation_mode="off").args.output_dir, "--overrides_file", path)


def test_an_index_out_of_range_is_refused(run, tmp_path):
    marks = marks_file(tmp_path, {48: "drop"})
    for data in (ROWS, Dataset.from_list(ROWS).to_iterable_dataset()):
        with pytest.raises(ValueError, match="row 48, which is out of range"):
            trained(data, overrides_file=marks, max_steps=1)
    with pytest.raises(SystemExit, match="out of range"):
        command("export", run[0], "--overrides_file", marks)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("index,decision\n3,keep\n4,\n,\n5.0, Drop\n3,keep\n", {3: "keep", 5: "drop"}),
        ("My review\n\nDECISION;Note;Index\r\ndrop;bad;2\r\n", {2: "drop"}),
        ("index,decision,srt_index,srt_origin,srt_decision\n9,approve,1,original,keep\n", {1: "keep"}),
        ("index,decision\n", {}),
        ("", "is empty"),
        ("index,decision\n3,maybe\n", "'maybe' as `decision` of row 3"),
        ("index,decision\n3,keep\n3,drop\n", "both `keep` and `drop`"),
        ("index;decision\n1.000;keep\n", "plain digits"),
        ("index,decision\n-1,keep\n", "plain digits"),
        ("index,decision\n,keep\n", "plain digits"),
        ("index,decision\n1,keep\n2,keep\n3,drop,too short\n", "Entry 3 .* is broken"),
        ("row,verdict\n3,keep\n", "needs the columns"),
    ],
)
def test_a_table_is_read_as_it_was_meant_or_refused(tmp_path, text, expected):
    path = tmp_path / "marks.csv"
    path.write_text(text)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            Overrides.read(path)
    else:
        assert {index: mark.choice for index, mark in Overrides.read(path).marks.items()} == expected


def test_a_missing_file_is_refused_before_the_model_is_loaded():
    with pytest.raises(FileNotFoundError, match="no overrides file"):
        curated(ROWS, "no such model", overrides_file="missing.csv")
