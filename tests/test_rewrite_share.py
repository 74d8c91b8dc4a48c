"""Batches that wait for rewrites, and a budget that lasts the run."""

import threading
import time
from collections import Counter

import pytest
from datasets import Dataset
from helpers import curated, kept, log, read_lines, toy_rows, trained, write_lines
from scripted_server import between
from test_recipes import run_recipe
from test_resume import interrupt

from srt import Rewrite
from srt.curation import schedule

_DISTINCT = {row["instruction"]: row["output"].partition(".")[0] + "." for row in toy_rows(80)}
ROWS = [
    {"instruction": asked, "output": f"{answer} It sleeps all day, and eats at night.", "better": answer}
    for asked, answer in _DISTINCT.items()
][:48]


class Replaying:
    """It writes answers only, and marks them as corrections, so that the student's taste plays no part."""

    def __init__(self, seconds=0.0):
        self.seconds, self.asked = seconds, []

    def __call__(self, request):
        self.asked.append((request.index, request.phase))
        time.sleep(self.seconds)
        return Rewrite(request.row["better"], corrects=True) if request.phase == "response" else None


def taught(student, teacher, rows=ROWS, **options):
    return trained(rows, student, teacher=teacher, learning_rate=1e-3, **options)


def batches(trainer):
    """For each step, how many rewrites and how many originals it trained on.

    The first may exceed its share, since its own rows are sent, and those found wrong leave room.
    """
    counts = Counter((each["step"], each["origin"]) for each in kept(trainer))
    return [(counts[step, "rewrite"], counts[step, "original"]) for step in range(1, trainer.state.global_step + 1)]


def assert_no_row_is_twice_in_a_batch(trainer):
    assert max(Counter((each["step"], each["index"]) for each in kept(trainer)).values()) == 1


@pytest.mark.parametrize(
    "share, options",
    [
        (0.5, {}),
        (1, {}),
        (0.5, {"keep_ratio": 0.5}),
        (1, {"keep_ratio": 0.5, "reflect_on": ["misaligned", "outranked"]}),
        (1, {"curation_mode": "reweight"}),
    ],
)
def test_a_share_of_every_batch_is_rewrites(student, share, options):
    teacher = Replaying(seconds=0.02)
    trainer = taught(student, teacher, ROWS[:32], rewrite_share=share, **options)
    first, *rest = batches(trainer)
    assert first[0] >= 4 * share and set(rest) == {(4 * share, 4 - 4 * share)}
    assert_no_row_is_twice_in_a_batch(trainer)
    assert len(teacher.asked) == len(set(teacher.asked))
    verdicts = Counter(each["verdict"] for each in log(trainer, "rewrites"))
    assert verdicts["unused"] <= 2 and verdicts["accepted"] >= 0.9 * 4 * share * trainer.state.global_step


def test_later_epochs_train_on_the_rewrites_and_pay_for_none_again(student):
    teacher = Replaying()
    trainer = taught(student, teacher, ROWS[:16], rewrite_share=1, num_train_epochs=3)
    assert set(batches(trainer)) == {(4, 0)}
    assert Counter(each["index"] for each in kept(trainer)) == dict.fromkeys(range(16), 3)
    assert len(teacher.asked) == len(set(teacher.asked))


def test_a_stream_has_its_share(student):
    trainer = taught(
        student, Replaying(), Dataset.from_list(ROWS).to_iterable_dataset(), rewrite_share=0.5, max_steps=6
    )
    assert set(batches(trainer)[1:]) == {(2, 2)}


def test_under_packing_the_share_is_of_tokens(student):
    trainer = taught(student, Replaying(), rewrite_share=0.5, packing=True, per_device_train_batch_size=2)
    assert all(rewrites > originals > 0 for rewrites, originals in batches(trainer)[1:-1])  # rewrites are shorter
    assert max(step["tokens_trained"] for step in log(trainer, "steps")) < 1.25 * 2 * 128


def test_the_teacher_works_while_the_student_trains(student):
    trainer = taught(student, Replaying(), rewrite_share=0.5, max_steps=6)
    assert log(trainer, "steps")[0]["teacher"]["asked"] >= 3 * 2


def test_a_small_budget_lasts_the_run_and_its_end_is_announced(student, capsys):
    teacher = Replaying()
    trainer = taught(student, teacher, rewrite_share=0.5, teacher_max_calls=8)
    asked = [step["teacher"]["asked"] for step in log(trainer, "steps")]
    assert asked[3] <= 6 and asked[5] < 8 and asked[-1] == len(teacher.asked) == 8
    assert {rewrites for rewrites, _ in batches(trainer)[1:]} == {2}
    uses = Counter(each["index"] for each in kept(trainer) if each["origin"] == "rewrite")
    assert len(uses) == 8 and max(uses.values()) <= 5
    assert capsys.readouterr().err.count("`teacher_max_calls` has run out. Training goes on with the 8 rewrites") == 1


def test_a_reply_that_lost_is_not_judged_again_at_once(student):
    def wordier(request):
        return Rewrite(request.response + " It is happy.") if request.phase == "response" else None

    trainer = taught(student, wordier, ROWS[:16], rewrite_share=0.5, num_train_epochs=2)
    losers = Counter(each["index"] for each in log(trainer, "rewrites") if each["verdict"] == "not_improved")
    assert len(losers) >= 4 and max(losers.values()) == 1


def test_an_original_is_not_trained_on_once_its_rewrite_is_accepted(student):
    trainer = taught(student, Replaying(), rewrite_share=0.75)
    accepted = {each["index"]: each["step"] for each in log(trainer, "rewrites") if each["verdict"] == "accepted"}
    originals = [each for each in kept(trainer) if each["origin"] == "original"]
    assert originals and all(each["step"] < accepted.get(each["index"], 99) for each in originals)


def test_a_teacher_that_declines_everything_leaves_the_original_rows(student, capsys):
    asked = []
    trainer = taught(student, asked.append, ROWS[:24], rewrite_share=0.5)
    assert set(batches(trainer)) == {(0, 4)} and len(asked) == len(log(trainer, "rewrites")) == 24
    assert "The teacher has no more rows to rewrite" in capsys.readouterr().err


def test_a_teacher_that_only_writes_answers_is_soon_asked_for_nothing_else(student):
    teacher = Replaying()
    taught(student, teacher, rewrite_share=1)
    phases = Counter(phase for _, phase in teacher.asked)
    assert phases["response"] == 48 and phases["instruction"] < 32


def test_training_goes_on_without_a_teacher_that_hangs(student, monkeypatch, capsys):
    monkeypatch.setattr(schedule, "_LONGEST_SILENCE", 0.2)
    monkeypatch.setattr(schedule, "_WAIT_SECONDS", 0.1)
    never = threading.Event()
    trainer = taught(student, lambda _: never.wait(), ROWS[:16], rewrite_share=1, teacher_final_wait=0)
    never.set()
    assert set(batches(trainer)) == {(0, 4)}
    assert "The teacher gave no reply" in capsys.readouterr().err


@pytest.mark.parametrize("share, budget", [(0.5, 12), (1, 1000)])
def test_a_resume_pays_for_nothing_again(student, tmp_path, share, budget):
    teacher = Replaying()
    options = {"rewrite_share": share, "teacher_max_calls": budget, "save_strategy": "steps", "save_steps": 3}

    def build():
        return curated(ROWS[:32], student, teacher=teacher, learning_rate=1e-3, output_dir=str(tmp_path), **options)

    interrupt(build(), 5)
    time.sleep(0.2)  # for calls in flight to be stored
    (resumed := build()).train(True)
    assert len(teacher.asked) == len(set(teacher.asked)) <= budget
    assert {rewrites for rewrites, _ in batches(resumed)[1:]} == {4 * share}
    accepted = Counter(each["index"] for each in log(resumed, "rewrites") if each["verdict"] == "accepted")
    assert set(accepted.values()) == {1} and len(accepted) == min(budget, 32)


def test_stored_replies_fill_the_share_with_no_budget(student, tmp_path):
    teacher = Replaying()
    teacher.cache_key = "v1"
    options = {"rewrite_share": 0.5, "teacher_cache": str(tmp_path / "replies.sqlite"), "rows": ROWS[:16]}
    taught(student, teacher, **options)
    again = taught(student, teacher, teacher_max_calls=0, **options)
    assert len(teacher.asked) == len(set(teacher.asked)) and sum(rewrites for rewrites, _ in batches(again)) >= 6


def test_a_new_instruction_is_accepted_trained_on_and_followed_up(student):
    """An instruction that says less makes its answer harder to predict, which raises IFD."""
    followed_up = {}

    def teacher(request):
        if request.phase == "instruction":
            animal, colour, place = request.instruction.split()[:3]
            return Rewrite(request.response, f"{animal} {colour} {place} say")
        followed_up[request.index] = request.instruction
        return None

    trainer = taught(student, teacher, ROWS[:24], rewrite_share=1)
    accepted = [each for each in log(trainer, "rewrites") if each["verdict"] == "accepted"]
    trained_on = {each["index"] for each in kept(trainer) if each["origin"] == "rewrite"}
    assert len(accepted) >= 4 and trained_on == {each["index"] for each in accepted}
    for each in accepted:
        assert each["phase"] == "instruction" and each["after"]["scores"]["ifd"] > each["before"]["scores"]["ifd"]
        assert each["row"]["instruction"] == each["after"]["instruction"] != each["before"]["instruction"]
        assert followed_up.get(each["index"], each["row"]["instruction"]) == each["row"]["instruction"]
    assert trained_on & followed_up.keys()


def test_the_papers_method_trains_on_a_row_only_after_both_phases(student):
    def teacher(request):
        if request.phase == "instruction":
            return Rewrite(request.response, request.instruction, corrects=True)
        time.sleep(0.05)
        return Rewrite(request.row["better"], corrects=True)

    trainer = taught(student, teacher, ROWS[:24], rewrite_share=1)
    accepted = [each for each in log(trainer, "rewrites") if each["verdict"] == "accepted"]
    finished = {each["index"]: each["step"] for each in accepted if each["phase"] == "response"}
    assert sum(each["phase"] == "instruction" for each in accepted) >= 20
    assert set(batches(trainer)) == {(4, 0)}
    assert all(each["step"] >= finished[each["index"]] for each in kept(trainer))


def test_a_recipe_that_is_given_a_teacher_trains_on_its_rewrites(student, server, tmp_path, monkeypatch):
    better = {row["instruction"]: row["better"] for row in ROWS}
    server.script = lambda prompt: (
        f"[Verdict] wrong [End][Better Answer] {better[between(prompt, 'instruction')]} [End]"
    )
    monkeypatch.chdir(tmp_path)
    run_recipe(student, write_lines(tmp_path / "rows.jsonl", ROWS), *server.flags)
    decisions = read_lines(tmp_path / "out" / "curation" / "decisions.jsonl")
    assert [each["origin"] for each in decisions if each["decision"] == "kept"] == ["rewrite"] * 8


def test_a_rewrite_is_used_again_in_the_step_that_turns_down_its_successor(student):
    def teacher(request):
        if request.phase == "instruction":
            return Rewrite(request.row["better"], request.instruction, corrects=True)
        time.sleep(1)  # past the step that accepts the first
        return Rewrite(request.response)

    options = {"reflect_on": ["outranked"], "teacher_max_calls": 2, "per_device_train_batch_size": 4, "max_steps": 4}
    trainer = taught(student, teacher, rewrite_share=0.25, **options)
    assert [each["verdict"] for each in log(trainer, "rewrites")] == ["accepted", "not_improved"]
    assert batches(trainer) == [(1, 3)] * 4
