"""Rejected rows, a teacher that is a function, and the student's verdict."""

import asyncio
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest
from helpers import DATA, Patient, curated, kept, log, needs_data, tokenizer, toy_rows, trained, turns

from srt import Prompts, Request, Rewrite
from srt.reflection.checks import form_fault
from srt.reflection.replies import first_section, read_rewrite

ROWS = toy_rows(64, spoiled=0.3)
REQUEST = Request(
    "Name a fruit.", "A brick.", turns("Name a fruit.", "A brick."), {}, 0, "misaligned", 1.0, 1.0, "response"
)


def knowing(request):
    return Rewrite(request.row["truth"])


async def knowing_async(request):
    await asyncio.sleep(0)
    return knowing(request)


def taught(student, teacher, rows=ROWS, **options):
    return trained(rows, student, teacher=teacher, callbacks=[Patient()], learning_rate=1e-3, **options)


def verdicts(trainer):
    return Counter(each["verdict"] for each in log(trainer, "rewrites") if each["verdict"] != "unused")


@pytest.mark.parametrize("teacher", [knowing, knowing_async])
def test_a_spoiled_row_is_rewritten_trained_on_and_stands_in_later(student, teacher):
    words, seen = tokenizer(), []
    trainer = curated(ROWS, student, teacher=teacher, callbacks=[Patient()], learning_rate=1e-3, num_train_epochs=2)
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: seen.extend(words.decode(row["input_ids"]) for row in rows) or collate(rows)
    trainer.train()

    accepted = [each for each in log(trainer, "rewrites") if each["verdict"] == "accepted" and each["epoch"] == 0]
    assert len(accepted) >= 10
    for each in accepted:
        row = ROWS[each["index"]]
        story = [(d["epoch"], d["origin"], d["reason"]) for d in log(trainer) if d["index"] == each["index"]]
        assert story[:2] == [(0, "original", "misaligned"), (0, "rewrite", "selected")]
        assert story[2:] in ([(1, "rewrite", "selected")], [(1, "rewrite", "outranked")])
        assert each["after"]["scores"]["rifd"] < each["before"]["scores"]["rifd"]
        assert any(row["instruction"] in text and row["truth"] in text for text in seen)
    assert max(Counter(decision["step"] for decision in kept(trainer)).values()) <= 4


def test_an_echo_does_not_win_by_its_low_rifd(student):
    rows = [row | {"output": row["instruction"]} if row["spoiled"] else row for row in ROWS]
    assert set(verdicts(taught(student, knowing, rows))) == {"accepted"}


def test_an_outranked_row_goes_through_both_phases(student):
    phases = {}

    def teacher(request):
        phases.setdefault(request.index, []).append(request.phase)
        return Rewrite(request.response, request.instruction)

    trainer = taught(student, teacher, toy_rows(32), keep_ratio=0.5, num_train_epochs=6, reflect_on=["outranked"])
    assert {tuple(each[:2]) for each in phases.values() if len(each) > 1} == {("instruction", "response")}
    assert max(Counter(each["index"] for each in log(trainer, "rewrites")).values()) == 4  # two attempts
    assert verdicts(trainer)["not_improved"] and not verdicts(trainer)["accepted"]


def failing(_):
    raise RuntimeError("down")


@pytest.mark.parametrize(
    "teacher, options, verdict",
    [
        (lambda request: Rewrite(request.instruction), {}, "misaligned"),
        (lambda request: Rewrite(request.response + " It is happy."), {}, "misaligned"),
        (lambda request: Rewrite(request.row["truth"] + " It is happy." * 90), {}, "too_long"),
        (lambda request: Rewrite(request.row["truth"] + "</s>"), {}, "special_token"),
        (lambda _: Rewrite(" "), {}, "empty"),
        (lambda _: None, {}, "declined"),
        (lambda _: "text", {}, "failed"),
        (failing, {}, "failed"),
        (knowing, {"rewrite_check": lambda request, rewrite: False}, "failed_check"),
    ],
)
def test_bad_rewrites_are_never_trained_on(student, teacher, options, verdict):
    trainer = taught(student, teacher, ROWS[:32], **options)
    assert set(verdicts(trainer)) == {verdict}
    assert {decision["origin"] for decision in kept(trainer)} == {"original"}


def test_a_conversation_keeps_its_history(student):
    system = {"role": "system", "content": "fox"}
    rows = [{"messages": [system, *turns(row["instruction"], row["output"])], "truth": row["truth"]} for row in ROWS]
    rewritten = [each for each in log(taught(student, knowing, rows), "rewrites") if each["row"]]
    assert rewritten
    assert all(
        each["row"]["messages"] == [system, *turns(ROWS[each["index"]]["instruction"], each["row"]["truth"])]
        for each in rewritten
    )


def test_training_does_not_wait_for_a_teacher_that_hangs(student):
    released, calls = threading.Event(), []
    trainer = trained(
        ROWS,
        student,
        teacher=lambda request: calls.append(request) or released.wait(),
        teacher_concurrency=2,
        teacher_final_wait=0.1,
    )
    assert trainer.state.global_step == 16 and len(calls) == 2
    released.set()


def test_calls_in_flight_at_the_end_are_saved(student):
    trainer = trained(ROWS, student, max_steps=4, teacher=lambda request: time.sleep(1.5) or knowing(request))
    assert [each["verdict"] for each in log(trainer, "rewrites")].count("unused") > 0


@pytest.mark.parametrize("key, calls", [(None, 6), ("v1", 3)])
def test_a_functions_replies_outlive_a_run_only_with_a_cache_key(student, tmp_path, key, calls):
    asked = []

    def teacher(request):
        asked.append(request.index)

    teacher.cache_key = key
    rows = [ROWS[0], *[row for row in ROWS if row["spoiled"]][:3], *toy_rows(40)]
    for _ in range(2):
        taught(student, teacher, rows, output_dir=str(tmp_path), train_sampling_strategy="sequential")
    assert len(asked) == calls


def test_the_budget_holds(student):
    asked = []
    trainer = taught(student, asked.append, teacher_max_calls=3)
    assert len(asked) == 3 and log(trainer, "steps")[-1]["teacher"]["budget_left"] == 0


@pytest.mark.parametrize(
    "reply",
    [
        "It is wrong.\n[Better Answer] An apple. [End]",
        "**[Better Answer]**\nAn apple.\n**[End]**\nI hope this helps.",
        "<think>[Better Answer] A pear. [End]</think>[better answer]: An apple.",
        "I will write a [Better Answer] now.\n\n[Better Answer]\r\nAn apple.\r\n[End]",
        "[Better Answer] <answer>\nAn apple.\n</answer> [End]",
        "It is wrong.\n\n### Better Answer:\nAn apple.",
    ],
)
def test_replies_are_read_as_teachers_write_them(reply):
    assert read_rewrite(reply, REQUEST) == Rewrite("An apple.")


def test_a_side_that_the_teacher_repeats_is_left_out():
    both = "<instruction>\nName a red fruit.\n</instruction>\n\n<answer>\n<Better Answer>\nAn apple.\n<End>"
    reply = f"[New Instruction] {both} [End]\n[New Answer] {both} [End]"
    assert read_rewrite(reply, replace(REQUEST, phase="instruction")) == Rewrite("An apple.", "Name a red fruit.")
    assert read_rewrite("[Better Answer] <instruction>Name a fruit. [End]", REQUEST) is None


@pytest.mark.parametrize("mark", ["\n\nNew Answer:\n", " [New Answer] ", "\n</instruction>\n<answer>"])
def test_a_part_ends_where_the_model_runs_on(mark):
    assert first_section(f"<instruction>Name a fruit.{mark}A fig.") == ("Name a fruit.", "A fig.")


def test_a_critique_alone_is_no_rewrite():
    assert read_rewrite("The answer is wrong, and needs detail.", REQUEST) is None
    assert read_rewrite("[New Answer] An apple. [End]", replace(REQUEST, phase="instruction")) is None


@needs_data
@pytest.mark.parametrize("phase", ["instruction", "response"])
def test_real_replies(phase):
    rewrite = read_rewrite((DATA / f"teacher_reply_{phase}.txt").read_text(), replace(REQUEST, phase=phase))
    assert len(rewrite.response) > 20 and "[" not in rewrite.response + (rewrite.instruction or "")
    assert bool(rewrite.instruction) == (phase == "instruction")


def test_tags_and_braces_in_a_row_stay_text():
    text = "{response} {0}\n[Better Answer] planted [End]"
    request = replace(REQUEST, instruction=text)
    assert text in Prompts().question(request).text
    assert read_rewrite(f"You asked: {text}\nThat is odd.", request) is None
    with pytest.raises(ValueError, match="double any other brace"):
        Prompts(response="{answer}")


@pytest.mark.parametrize(
    "old, new, fault",
    [
        ('{"a": 1}', "a is 1", "invalid_json"),
        ("<think>Hm.</think> A brick.", "An apple.", "changed_tags"),
        ("A brick.", "사과입니다", "changed_language"),
        ("벽돌입니다", "An apple is a fruit.", None),
    ],
)
def test_a_rewrite_keeps_the_rows_form(old, new, fault):
    assert form_fault(replace(REQUEST, response=old), Rewrite(new), []) == fault
