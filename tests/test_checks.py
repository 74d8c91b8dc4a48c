"""The checks on whole answers, with a real student; and rules, repeats and kinds, with the toy one."""

import random
from collections import Counter

import numpy as np
import pytest
from datasets import Dataset
from helpers import ROOT, chats, kept, log, lora, read_lines, settings, tokenizer, toy_rows, trained, turns

from srt import SRTConfig, SRTTrainer
from srt.data.files import load_data
from srt.data.survey import encoder_for
from srt.options import ColumnOptions
from srt.scoring.reference import Reference
from srt.selection.checks import Cause, Echo, Finding, Loop, RunsOn, Unrelated
from srt.selection.gate import Gate, GateHistory, Inspection, Observation
from srt.selection.mixture import Mixture, Split
from srt.selection.repeats import Repeats

DEMO = read_lines(ROOT / "recipes/demo_data.jsonl")
DEMO_FAULTS = {1: "loop", 12: "unrelated", 13: "cut_off", 15: "runs_on", 54: "echo"}
DEMO_BAD = {1, 7, 12, 13, 15, 16, 17, 25, 31, 32, 50, 54, 62, 63, 78}


@pytest.fixture(scope="module")
def real_run():
    """The demo's rows as conversations, and one more whose first answer belongs elsewhere."""
    first = turns("What do bees make?", "The train to the coast leaves from platform four at a quarter past nine.")
    rows = [*chats(DEMO), {"messages": first + turns(DEMO[2]["instruction"], DEMO[2]["output"])}]
    args = SRTConfig(**settings(per_device_train_batch_size=16, optim="adamw_torch", learning_rate=3e-4))
    args.train_sampling_strategy = "sequential"  # backwards: a base model must first learn where answers end
    args.model_init_kwargs = {"dtype": "float32"}
    trainer = SRTTrainer("HuggingFaceTB/SmolLM2-135M", args, train_dataset=rows[::-1], peft_config=lora())
    trainer.train()
    return {len(DEMO) - each["index"]: each for each in log(trainer)}


def test_each_fault_is_found_and_named(real_run):
    assert {index: real_run[index]["cause"] for index in DEMO_FAULTS} == DEMO_FAULTS
    assert all(real_run[index]["evidence"] is not None for index in DEMO_FAULTS)
    assert real_run[32]["reason"] == "misaligned" and real_run[len(DEMO)]["cause"] == "unrelated"


def test_good_rows_are_left_alone_and_every_row_has_scores(real_run):
    assert sum(real_run[index]["decision"] == "rejected" for index in set(range(len(DEMO))) - DEMO_BAD) <= 2
    assert all(each["ifd"] and each["rifd"] for each in real_run.values() if each["status"] == "ok")


def reference_of(rows):
    data = load_data(rows)
    encoder = encoder_for(data, tokenizer(), ColumnOptions())
    return Reference(encoder.encode(list(data), range(len(data))), encoder)


def objections(check, rows):
    """For each of `rows`, as a minority among toy rows, whether a check that needs no student rejects it."""
    reference = reference_of([*rows, *toy_rows(90)])
    findings = [check(reference, (), None).examine(turn, {}) for turn in reference.first_turns[: len(rows)]]
    return [bool(finding and finding.probability) for finding in findings]


def pairs(*texts):
    return [{"instruction": instruction, "output": output} for instruction, output in texts]


SENTENCES = [row["output"] for row in DEMO[40:50]]


@pytest.mark.parametrize(
    "make",
    [
        lambda text: (f"{text.lower()}\n\nRestore the capitals.", text),
        lambda text: (f"{text}\n\nGive the first three words.", " ".join(text.split()[:3])),
    ],
)
def test_a_task_that_copies_is_no_echo(make):
    rows = pairs(*map(make, SENTENCES), ("Describe the planet Mars.", "Describe the planet Mars."))
    assert objections(Echo, rows) == [False] * len(SENTENCES) + [True]


@pytest.mark.parametrize(
    "instruction, answer, is_fault",
    [
        ("Write one seventh as a decimal.", "0." + "142857" * 8, False),
        ("Give a table of zeros.", "| 0 | 0 | 0 |\n" * 8, False),
        ("Tag each word: " + "the cat sat on a mat " * 3, "O " * 18, False),
        ("Write a chorus.", "Roll on, river, roll on home\n" * 4, False),
        ("What do pandas eat?", "They eat " + "and they eat " * 9, True),
        ("Say why.", "Because it is. " * 12, True),
    ],
)
def test_only_empty_repetition_is_a_loop(instruction, answer, is_fault):
    assert objections(Loop, pairs((instruction, answer))) == [is_fault]


@pytest.mark.parametrize("is_the_form", [False, True])
def test_a_last_line_that_all_rows_have_is_no_break(is_the_form):
    ends = ["\nResult: 42" if is_the_form or not place else "" for place in range(20)]
    reference = reference_of(
        [row | {"output": row["output"] + end} for row, end in zip(toy_rows(20), ends, strict=True)]
    )
    turn = reference.first_turns[0]
    predictions = np.zeros((2, len(turn.answer)))
    predictions[0, -len(reference.encoder.text_ids(ends)[0])] = 2.5
    assert bool(RunsOn(reference, (), None).questions(turn.read(predictions), {})) != is_the_form


@pytest.mark.parametrize("junk_share", [0.001, 0.2])
@pytest.mark.parametrize("loss_later, is_fault", [(1.0, False), (3.0, True)])
def test_a_row_is_not_rejected_on_its_first_words_alone(loss_later, is_fault, junk_share):
    reference = reference_of(pairs(("cow red barn: say more", " ".join(SENTENCES))) + toy_rows(20))
    turn = reference.first_turns[0]
    turn = turn.read(np.full((2, len(turn.head)), 3.0))  # before ranking, only this much has been read
    check, losses = (
        Unrelated(reference, (), Mixture({turn.kind: Split(0.0, 1.0, 4.0, 1.0, junk_share)}, junk_share, 4.0)),
        {},
    )
    while wanted := [query for query in check.questions(turn, losses) if query not in losses]:
        for query in wanted:
            losses[query] = np.full(len(query.positions), 3.0)
            if query.ids[: len(turn.context)] == turn.context:
                losses[query][len(turn.head) :] = loss_later
    assert (check.examine(turn, losses).probability > 0.4) == is_fault


@pytest.mark.parametrize(
    "instruction, answer, junk_share, is_fault",
    [
        ("cow red barn: say more", "A blue hen lives in the pond.", 0.12, True),
        ("cow red barn: say more", "30932", 0.12, False),
        ("cow red barn: say more", "30932", 0.4, True),
        ("cow red barn 写三种", "A blue hen lives in the pond.", 0.18, False),
        ("cow red barn 写三种", "A blue hen lives in the pond.", 0.4, True),
        ("写三种交通方式。", "A blue hen lives in the pond.", 0.7, False),
        ("4815+162342=", "A blue hen lives in the pond.", 0.4, True),
    ],
)
def test_what_the_student_may_not_know_is_junk_only_where_much_is(instruction, answer, junk_share, is_fault):
    reference = reference_of(pairs((instruction, answer)))
    turn = reference.first_turns[0]
    turn = turn.read(np.full((2, len(turn.answer)), 3.0))
    check = Unrelated(reference, (), Mixture({turn.kind: Split(0.0, 1.0, 4.0, 1.0, junk_share)}, junk_share, 4.0))
    losses = {query: np.full(len(query.positions), 3.0) for query in check.questions(turn, {})}
    assert (check.examine(turn, losses).probability > 0.4) == is_fault


@pytest.mark.parametrize("loss_later, is_admitted", [(1.0, True), (3.0, False)])
def test_a_rewrite_may_show_its_relevance_after_its_first_words(loss_later, is_admitted):
    reference = reference_of(pairs(("cow red barn: say more", " ".join(SENTENCES))))
    turn, rng = reference.first_turns[0], np.random.default_rng(0)
    turn = turn.read(np.tile(np.where(np.arange(len(turn.answer)) < len(turn.head), 3.0, loss_later), (2, 1)))
    rows, decoys = ([(turn.kind, value) for value in rng.normal(mean, 2, 64)] for mean in (20, 0))
    gate = Gate(reference, GateHistory({Cause.UNRELATED: rows}, decoys), {})
    gate.losses[gate.unrelated.long_look(turn)] = np.full(len(gate.unrelated.long_look(turn).positions), 3.0)
    inspection = Inspection((Observation(turn.kind, Finding(Cause.UNRELATED, 0.0, 0.1)),))
    assert gate.admits_rewrite([turn], inspection, corrects=False) == is_admitted


@pytest.mark.parametrize("instruction, can_see", [("cow red barn: say more", True), ("못 알아들었어", False)])
def test_an_unknown_script_is_not_taken_for_a_pool_of_junk(instruction, can_see):
    rng = np.random.default_rng(0)
    rows, decoys = ([(0, value) for value in rng.normal(means, 2)] for means in ([0, 0, 0, 20] * 32, [0] * 64))
    gate = Gate(reference_of(pairs((instruction, "A red cow."))), GateHistory({Cause.UNRELATED: rows}, decoys), {})
    assert gate.is_active == can_see


def test_each_task_is_a_kind_of_its_own():
    rng = random.Random(0)
    tasks = ["Add the two numbers: {} {}", "Which is larger, {} or {}?", "Multiply {} by {}, please."]
    rows = pairs(*((task.format(*rng.sample(range(999), 2)), "7") for task in tasks for _ in range(20)))
    kinds = [turn.kind for turn in reference_of(rows).first_turns]
    assert sorted(Counter(kinds).values()) == [20] * 3 and len(set(kinds[::20])) == 3


@pytest.mark.parametrize("is_stream", [False, True])
def test_mostly_junk_is_named_and_still_dropped(student, capsys, is_stream):
    rows = sorted(toy_rows(160, spoiled=0.7), key=lambda row: not row["spoiled"])
    data = Dataset.from_list(rows).to_iterable_dataset() if is_stream else rows
    trainer = trained(data, student, learning_rate=1e-3, max_steps=20, per_device_train_batch_size=8)
    assert len(kept(trainer)) >= 35 and sum(rows[each["index"]]["spoiled"] for each in kept(trainer)) <= 4
    assert "answers don't fit their instructions" in capsys.readouterr().err


def test_rules_and_policies_veto_with_a_cause(student):
    rows = toy_rows(32)
    trainer = trained(
        rows,
        student,
        rules=[lambda sample: "happy" if "happy" in sample.response else None],
        policy=lambda candidates: [None if each.sample.index == 31 else 0 for each in candidates],
    )
    vetoed = {each["index"]: each["cause"] for each in log(trainer) if each["reason"] == "vetoed"}
    assert vetoed == {31: "policy"} | {index: "happy" for index, row in enumerate(rows) if "happy" in row["output"]}
    with pytest.raises(TypeError, match="None or a word"):
        trained(rows, rules=[lambda _: True])


@pytest.mark.parametrize("drop", [False, True])
def test_repeats_are_counted_and_dropped_on_request(capsys, drop):
    rows = [row for index, row in enumerate(DEMO[:30]) if index not in DEMO_BAD]
    near = {"instruction": rows[0]["instruction"].upper(), "output": rows[0]["output"] + "  Enjoy"}
    trainer = trained(
        [*rows, rows[1], near],
        drop_duplicates=drop,
        num_train_epochs=2,
        train_sampling_strategy="sequential",
        max_length=256,
    )
    repeats = [each for each in log(trainer) if each["duplicate_of"] is not None]
    assert [(each["index"], each["duplicate_of"]) for each in repeats] == [(len(rows), 1), (len(rows) + 1, 0)] * 2
    assert {each["reason"] for each in repeats} == {"duplicate" if drop else "selected"}
    assert all(each["ifd"] for each in repeats) and "2 rows repeat an earlier one" in capsys.readouterr().err


def test_rows_that_share_a_long_task_are_no_repeats():
    task = " ".join(SENTENCES) + " Is this a question? "
    samples = reference_of(pairs(*((task + row["instruction"], "yes") for row in DEMO[40:]))).samples
    repeats = Repeats(samples)
    assert [repeats.note(sample) for sample in samples] == [None] * 40


def test_stock_answers_and_preambles_are_reported(capsys):
    preamble, stock = "Certainly! I am very glad to help you with that. ", "I am sorry, but I do not know."
    rows = [row | {"output": stock if place % 2 else preamble + row["output"]} for place, row in enumerate(DEMO[40:56])]
    trained([*rows, *DEMO[56:]], max_steps=1, max_length=256)
    said = capsys.readouterr().err
    assert f"8 with different instructions have the same answer: {stock!r}" in said
    assert "8 with different instructions open their answer with: 'Certainly! I am very" in said


def test_a_clean_pool_is_said_to_have_little_to_find(student, capsys):
    trained(toy_rows(64), student, learning_rate=1e-3)
    assert "little to find" in capsys.readouterr().err
