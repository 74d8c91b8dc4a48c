"""Rows that wait for the teacher's verdict, corrections, and runs that ride out the teacher's troubles."""

import re
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from helpers import Patient, command, curated, kept, log, toy_rows, trained
from scripted_server import between
from test_resume import interrupt
from transformers import TrainerCallback

from srt import Rewrite
from srt.curation import schedule
from srt.reflection import pacing

# A wrong answer here is fluent and on the subject, so no check can see it.
_DISTINCT = {row["instruction"]: row["output"].partition(".")[0] + "." for row in toy_rows(60)}
ROWS = [
    {"instruction": asked, "output": answer + " It is happy." * (place % 3 == 0), "truth": answer}
    for place, (asked, answer) in enumerate(_DISTINCT.items())
][:32]
WRONG = {place for place, row in enumerate(ROWS) if row["output"] != row["truth"]}
EVERY_ROW_ONCE = Counter((place, "rewrite" if place in WRONG else "original") for place in range(len(ROWS)))
SPOILED = toy_rows(48, spoiled=0.4)
REVIEW = {"reflect_on": ["misaligned", "suspect"], "learning_rate": 1e-3}


def knowing(request):
    return None if request.response == request.row["truth"] else Rewrite(request.row["truth"], corrects=True)


def trained_on(trainer):
    return Counter((each["index"], each["origin"]) for each in kept(trainer))


@pytest.mark.parametrize("epochs, seconds", [(1, 0.1), (2, 0)])
def test_a_wrong_answer_is_never_trained_on_and_no_row_is_lost(student, epochs, seconds):
    asked = []

    def teacher(request):
        asked.append(request.index)
        time.sleep(seconds)
        return knowing(request)

    trainer = trained(ROWS, student, teacher=teacher, num_train_epochs=epochs, **REVIEW)
    assert sorted(asked) == list(range(len(ROWS)))
    assert trained_on(trainer).keys() == EVERY_ROW_ONCE.keys()
    assert max(trained_on(trainer).values()) == epochs


def test_a_row_that_comes_round_again_before_its_verdict_still_waits(student):
    def slow(request):
        time.sleep(0.3)
        return knowing(request)

    trainer = trained(ROWS[:4], student, teacher=slow, num_train_epochs=3, **REVIEW)
    assert trained_on(trainer).keys() == {each for each in EVERY_ROW_ONCE if each[0] < 4}


def test_a_small_budget_holds_the_most_doubtful_rows_of_each_window(student):
    trainer = trained(ROWS, student, teacher=lambda _: None, teacher_max_calls=7, **REVIEW)
    held = [each for each in log(trainer) if each["reason"] == "suspect"]
    assert [each["step"] for each in held] == list(range(1, 8))
    earlier = set()
    for each in held:
        rivals = [other for other in kept(trainer) if other["step"] == each["step"] and other["index"] not in earlier]
        assert each["doubt"] >= max(other["doubt"] for other in rivals) - 1e-3
        earlier.add(each["index"])
    assert trained_on(trainer) == Counter((place, "original") for place in range(len(ROWS)))


def test_a_corrected_answer_stays_out_even_if_its_correction_fails(student):
    def echoing(request):
        return Rewrite(request.instruction, corrects=True) if request.index in WRONG else None

    trainer = trained(ROWS, student, teacher=echoing, num_train_epochs=2, **REVIEW)
    assert {index for index, _ in trained_on(trainer)} == set(range(len(ROWS))) - WRONG
    assert {each["index"] for each in log(trainer) if each["reason"] == "corrected"} == WRONG


def test_rows_are_released_when_the_teacher_fails(student):
    trainer = trained(ROWS, student, teacher=lambda _: 1 / 0, **REVIEW)
    assert trained_on(trainer) == Counter((place, "original") for place in range(len(ROWS)))


def test_rows_are_released_when_the_teacher_hangs(student, monkeypatch, capsys):
    monkeypatch.setattr(schedule, "_WAIT_SECONDS", 0.1)
    never = threading.Event()
    trainer = trained(ROWS, student, teacher=lambda _: never.wait(), teacher_final_wait=0.1, **REVIEW)
    never.set()
    assert trained_on(trainer) == Counter((place, "original") for place in range(len(ROWS)))
    assert "suspect rows go unreviewed" in capsys.readouterr().err


class StopAt(TrainerCallback):
    """As a preempted job does, it saves and stops in the same step."""

    def on_step_end(self, _, state, control, **__):
        control.should_save = control.should_training_stop = state.global_step == 3


@pytest.mark.parametrize("is_killed", [True, False])
def test_a_resume_loses_and_doubles_no_held_row(student, tmp_path, is_killed):
    asked = []

    def build(*callbacks):
        def teacher(request):
            asked.append(request.index)
            return knowing(request)

        saving = {"save_strategy": "steps", "save_steps": 3, "output_dir": str(tmp_path)}
        return curated(ROWS, student, teacher=teacher, teacher_max_calls=32, callbacks=[*callbacks], **saving, **REVIEW)

    if is_killed:
        interrupt(build(Patient()), 5)
    else:
        build(StopAt()).train()
    (resumed := build()).train(True)
    assert sorted(asked) == list(range(len(ROWS)))
    assert trained_on(resumed) == EVERY_ROW_ONCE


@pytest.mark.parametrize("reason", ["unscorable", "vetoed"])
def test_an_empty_or_vetoed_answer_is_replaced(student, reason):
    rows = [row | {"output": ""} if row["output"] != row["truth"] and reason == "unscorable" else row for row in ROWS]
    rules = [lambda sample: "cheerful" if "happy" in sample.response else None]
    told = set()

    def teacher(request):
        told.add(request.reason)
        return Rewrite(request.row["truth"])

    options = {"reflect_on": [reason], "rules": rules, "train_sampling_strategy": "sequential", "learning_rate": 1e-3}
    trainer = trained(rows, student, teacher=teacher, callbacks=[Patient()], num_train_epochs=2, **options)
    assert told == {reason} and trained_on(trainer).keys() == EVERY_ROW_ONCE.keys()


def test_late_rewrites_push_no_good_row_out_and_log_their_junk_probability(student):
    """The spoiled rows come first and are answered later, so that no batch has a place to spare."""
    rows = [*[row for row in SPOILED if row["spoiled"]][:4], *toy_rows(80, seed=3)]
    is_late = threading.Event()

    class Late(Patient):
        def on_step_end(self, *_, **__):
            is_late.set()
            super().on_step_end()

    def teacher(request):
        is_late.wait()
        return knowing(request)

    options = {"train_sampling_strategy": "sequential", "learning_rate": 1e-3}
    trainer = trained(rows, student, teacher=teacher, callbacks=[Late()], **options)
    rewrites = [each for each in kept(trainer) if each["origin"] == "rewrite"]
    assert len(rewrites) == 4 and min(each["step"] for each in rewrites) > 16
    assert {each["index"] for each in kept(trainer)} == set(range(len(rows)))
    assert all(0 < each["junk_probability"] < 0.4 for each in rewrites)


def answering(rows):
    truths = {row["instruction"]: row["truth"] for row in rows}
    return lambda prompt: f"[Verdict] wrong [End]\n[Better Answer] {truths[between(prompt, 'instruction')]} [End]"


def test_an_outage_costs_no_budget_and_no_row(student, server, monkeypatch):
    """The pauses are cut a hundredfold, so that 0.6 s of errors are as many rounds as a minute's."""
    monkeypatch.setattr(pacing, "_FIRST_PAUSE", pacing._FIRST_PAUSE / 100)
    monkeypatch.setattr(pacing, "_LONGEST_PAUSE", pacing._LONGEST_PAUSE / 100)
    answer, answered, began = answering(ROWS), [], []

    def script(prompt):
        if len(answered) >= 8:
            began.append(time.monotonic())
            if began[-1] - began[0] < 0.6:
                return 500
        answered.append(prompt)
        return answer(prompt)

    server.script = script
    trainer = trained(ROWS, student, teacher_max_calls=len(ROWS), **server.options, **REVIEW)
    assert len(server.prompts) > len(answered) == len(ROWS)
    assert trained_on(trainer) == EVERY_ROW_ONCE


def test_a_resume_after_a_bad_key_asks_about_every_faulty_row(student, server, tmp_path):
    def build():
        saving = {"save_strategy": "steps", "save_steps": 4, "output_dir": str(tmp_path), "num_train_epochs": 1}
        return curated(SPOILED, student, callbacks=[Patient()], learning_rate=1e-3, **server.options, **saving)

    server.script = lambda _: 401
    interrupt(first := build(), 9)
    assert log(first, "steps")[-1]["teacher"]["answered"] == 0
    server.script, server.prompts = answering(SPOILED), []
    (resumed := build()).train(True)
    faulty = [each["index"] for each in log(resumed) if each["reason"] == "misaligned" and each["step"] < 12]
    assert len(faulty) > 10 and set(faulty) <= {each["index"] for each in log(resumed, "rewrites")}
    assert log(resumed, "steps")[-1]["teacher"]["calls"] == len(server.prompts)


def test_the_console_and_the_report_agree_on_late_and_unsent_requests(student, server, capsys):
    answer, has_ended = answering(SPOILED), threading.Event()

    class End(TrainerCallback):
        def on_train_end(self, *_, **__):
            threading.Timer(0.5, has_ended.set).start()

    server.script = lambda prompt: has_ended.wait() and answer(prompt)
    trainer = trained(SPOILED, student, callbacks=[End()], max_steps=6, teacher_concurrency=2, **server.options)
    console = capsys.readouterr().err
    command("report", trainer.args.output_dir)
    report = next(Path(trainer.args.output_dir).rglob("*.html")).read_text()
    spent = re.search(r"That took (\d+) calls and (\d+) tokens", console)
    assert int(spent[2]) == 10 * int(spent[1]) == 10 * len(server.prompts) > 0 and spent[0] in report
    unsent = re.search(r"(\d+) requests? (?:was|were) still queued", console)
    assert unsent[0] in report and int(unsent[1]) + int(spent[1]) == int(re.search(r"asked (\d+) times", console)[1])


def test_a_pool_too_small_to_calibrate_on_still_takes_corrections(student):
    trainer = trained(ROWS[:4], student, teacher=knowing, **REVIEW)
    assert trained_on(trainer).keys() == {each for each in EVERY_ROW_ONCE if each[0] < 4}


def test_a_review_also_mends_the_faults_of_the_last_step(student):
    rows = [*ROWS[:15], next(row for row in SPOILED if row["spoiled"])]
    rows = [{name: row[name] for name in ROWS[0]} for row in rows]
    trainer = trained(rows, student, teacher=knowing, train_sampling_strategy="sequential", **REVIEW)
    assert [each["reason"] for each in log(trainer) if each["index"] == 15] == ["misaligned", "selected"]
