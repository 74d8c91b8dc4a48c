"""`srt compare`, and the interval that it shares with `srt perplexity`."""

import json

import numpy as np
import pytest
import torch
from helpers import command, lora, read_lines, saved, tiny, tokenizer, toy_rows, trained, turns, write_lines

import srt
from srt.data.files import load_data
from srt.evaluation.bootstrap import paired_difference
from srt.evaluation.held_out import hold_out
from srt.evaluation.overlap import exact_match, rouge_l
from srt.models import load_model
from srt.options import ColumnOptions

ROWS = [row | {"kind": "ab"[place % 2]} for place, row in enumerate(toy_rows(24, seed=5))]


@pytest.fixture
def compare(tmp_path):
    def run(a, b, *flags, rows=ROWS):
        data, output = write_lines(tmp_path / "held_out.jsonl", rows), tmp_path / "comparison.json"
        command("compare", a, b, "--data", data, "--output", output, "--max_new_tokens", 24, *flags)
        return json.loads(output.read_text())

    return run


def test_the_interval_covers_the_truth_as_often_as_it_says():
    random = np.random.default_rng(0)
    difficulty = random.normal(5, 3, (100, 60))  # shared by both models, so pairing removes it
    found = [paired_difference(rows + random.normal(0.2, 0.5, 60), rows) for rows in difficulty]
    assert 88 <= sum(each.low < 0.2 < each.high for each in found) <= 99
    assert np.mean([each.high - each.low for each in found]) == pytest.approx(2 * 1.96 * 0.5 / 60**0.5, rel=0.1)


@pytest.mark.parametrize(
    "a, b", [([1], [0]), ([1] * 3, [0] * 3), ([1] * 5 + [0] * 95, [0] * 100), ([0.5362] * 50, [0.5363] * 50)]
)
def test_a_few_rows_or_a_rounding_error_name_no_winner(a, b):
    assert not paired_difference(a, b).is_measurable


@pytest.mark.parametrize(
    "answer, reference, match, rouge",
    [
        (" New  york.", "new York", 1, 1),
        ("-5", "5", 0, 1),
        ("a c b d", "a b c d e f", 0, 0.6),
        ("北京市", "北京", 0, 0.8),
        ("", "yes", 0, 0),
        ("+", "+", 1, 1),
    ],
)
def test_overlap(answer, reference, match, rouge):
    assert (exact_match(answer, reference), rouge_l(answer, reference)) == (match, pytest.approx(rouge))


def test_a_better_model_wins_overall_and_in_each_group(compare, student, untrained, capsys):
    found = compare(untrained, student, "--group_by", "kind")
    scores = srt.score(student, ROWS, ifd_only=True)
    loss = np.average(list(scores["loss_response"]), weights=list(scores["response_tokens"]))
    assert found["overall"]["loss"]["b"] == pytest.approx(loss, abs=1e-4)
    assert found["overall"]["loss"]["low"] > 0 > found["overall"]["ROUGE-L"]["high"]
    assert {name: group["exact match"]["rows"] for name, group in found["groups"].items()} == {"a": 12, "b": 12}
    assert capsys.readouterr().out.splitlines()[-1] == found["verdict"]
    assert found["verdict"].startswith(f"{student} is better on loss")


def test_a_model_ties_with_a_near_copy(compare, student, tmp_path, capsys):
    model = load_model(student)
    with torch.no_grad():
        model.lm_head.weight *= 1.0001
    copy = saved(model, tmp_path / "copy")
    assert "no measurable difference" in compare(student, copy)["verdict"]
    command("perplexity", tmp_path / "held_out.jsonl", "--model", student, "--model", copy)
    said = capsys.readouterr().err
    assert "No measurable difference" in said and "95% interval" in said


def test_other_tokenizers_are_compared_in_bits_and_long_answers_are_not_matched(compare, student, tmp_path):
    words = tokenizer()
    words.add_tokens(["lives in the"])
    rows = [{"messages": turns(row["instruction"], row["output"] * 5)} for row in ROWS[:8]]
    found = compare(student, saved(tiny(vocab_size=576), tmp_path / "other", words), rows=rows)
    assert list(found["overall"]) == ["bits per byte"]


def test_a_runs_spending_is_shown_and_leaked_rows_are_named(compare, student, tmp_path, capsys):
    run = tmp_path / "run"
    options = {"keep_ratio": 0.5, "selection_policy": "random", "peft_config": lora(), "output_dir": str(run)}
    trained(ROWS[:16], student, **options).save_model()
    steps = read_lines(run / "curation/steps.jsonl")
    added = {"tokens_trained": 100, "rows_trained": 4, "step_seconds": 1.5}
    write_lines(run / "curation/steps.jsonl", [step | added | {"teacher": {"calls": step["step"]}} for step in steps])
    found = compare(run, student)
    spent = {"steps": 2, "rows_trained": 8, "tokens_trained": 200, "seconds": 3.0, "teacher_calls": 2}
    assert spent.items() < found["a"]["spending"].items() and found["b"]["spending"] is None
    assert "16 of the 24 rows aren't held out" in capsys.readouterr().err

    released = [{name: value for name, value in step.items() if name not in added} for step in steps]
    write_lines(run / "curation/steps.jsonl", released)
    assert {"rows_trained": 8, "seconds": None}.items() < compare(run, student)["a"]["spending"].items()


def test_mistakes_get_a_message(compare, student, tmp_path):
    with pytest.raises(SystemExit, match="`group_by` is 'task'"):
        compare(student, student, "--group_by", "task")
    (tmp_path / "unfinished/checkpoint-5").mkdir(parents=True)
    with pytest.raises(SystemExit, match=r"no final model.*checkpoint-5"):
        compare(student, tmp_path / "unfinished")


@pytest.mark.parametrize("arguments", ["compare MODEL MODEL --data rows.jsonl", "generate rows.jsonl --model MODEL"])
def test_a_file_of_the_users_is_not_overwritten(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="--overwrite"):
        command(*arguments.split(), "--output", write_lines(tmp_path / "mine.json", ROWS))


def test_repeats_of_an_instruction_stay_on_one_side():
    rows = toy_rows(40)
    data = load_data(rows + [{"instruction": row["instruction"].upper(), "output": "Other."} for row in rows])
    train, held = hold_out(data, 0.25, ColumnOptions())
    assert (len(train), len(held)) == (60, 20)
    assert not {text.lower() for text in train["instruction"]} & {text.lower() for text in held["instruction"]}
    with pytest.raises(ValueError, match="can't be held out"):
        hold_out(data, 80, ColumnOptions())
