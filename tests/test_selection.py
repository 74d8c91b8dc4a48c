import json
from pathlib import Path

import numpy as np
import pytest
from helpers import kept, log, toy_rows, trained

import srt
from srt.scoring.degenerate import is_echo, is_loop
from srt.selection.checks import Cause
from srt.selection.gate import GateHistory
from srt.selection.mixture import Mixture
from srt.selection.selector import Selector


@pytest.mark.parametrize("batch", [1, 8])
def test_the_gate_keeps_junk_out_from_the_first_step(student, batch):
    rows = toy_rows(120, spoiled=0.3)
    trainer = trained(rows, student, per_device_train_batch_size=batch, learning_rate=1e-3)
    wrong = [each for each in log(trainer) if (each["reason"] == "misaligned") != rows[each["index"]]["spoiled"]]
    assert len(wrong) <= 3
    assert log(trainer, "steps")[0]["gate"]["active"]
    assert log(trainer, "steps")[-1]["gate"]["junk_share"] == pytest.approx(0.3, abs=0.1)


def test_clean_data_is_left_alone(student):
    assert len(kept(trained(toy_rows(120), student, learning_rate=1e-3))) >= 117


def test_a_blind_student_stands_down_and_says_so_once(capsys):
    trainer = trained(toy_rows(64, spoiled=0.3), keep_ratio=0.5, learning_rate=1e-5)
    assert {decision["reason"] for decision in log(trainer)} == {"selected", "outranked"}
    assert capsys.readouterr().err.count("stands down") == 1


def test_weights_are_bounded_with_mean_one_and_junk_has_none(student):
    rows = toy_rows(96, spoiled=0.3)
    trainer = trained(rows, student, curation_mode="reweight", per_device_train_batch_size=16, learning_rate=1e-3)
    given = [decision["weight"] for decision in kept(trainer)]
    assert np.mean(given) == pytest.approx(1) and min(given) > 0.2 and max(given) < 2.5
    assert sum(each["weight"] for each in log(trainer) if rows[each["index"]]["spoiled"]) < 2


def test_top_ifd_takes_the_highest_below_one(student):
    decisions = log(trained(toy_rows(16), student, selection_policy="top_ifd", keep_ratio=0.25))
    eligible = sorted(
        (each for each in decisions if each["ifd"] < 1 and each["rifd"] < 1), key=lambda each: -each["ifd"]
    )
    assert [each["decision"] for each in eligible] == ["kept"] * 4 + ["rejected"] * (len(eligible) - 4)
    assert not any(each["estimated"] for each in decisions)


@pytest.mark.parametrize(
    "option, score, reason",
    [("min_ifd", "ifd", "too_easy"), ("max_ifd", "ifd", "too_hard"), ("max_rifd", "rifd", "infeasible")],
)
def test_fixed_bounds(option, score, reason):
    decisions = log(trained(toy_rows(32), selection_policy="random", learning_rate=0.0, **{option: 1.0}))
    assert {each["reason"] for each in decisions} == {reason, "selected"}
    assert all((each["reason"] == reason) == ((each[score] < 1) == (option == "min_ifd")) for each in decisions)


def test_each_group_keeps_its_share():
    rows = [row | {"Topic": "rare" if place % 5 == 0 else "common"} for place, row in enumerate(toy_rows(100))]
    trainer = trained(
        rows,
        keep_ratio=0.5,
        select_within="topic",
        policy=lambda found: [each.sample.row["Topic"] == "common" for each in found],
    )
    assert sum(rows[each["index"]]["Topic"] == "rare" for each in kept(trainer)) == pytest.approx(10, abs=1)


def test_protected_rows_are_always_trained_on_and_never_sent(student):
    rows, asked = toy_rows(40, spoiled=0.3), []
    trainer = trained(
        rows,
        student,
        keep_ratio=0.5,
        protect_column="spoiled",
        teacher=asked.append,
        reflect_on=["misaligned", "outranked"],
    )
    protected = {each["index"] for each in kept(trainer) if (each["reason"], each["weight"]) == ("protected", 1)}
    assert protected == {place for place, row in enumerate(rows) if row["spoiled"]}
    assert asked and not protected & {request.index for request in asked}


def test_later_epochs_favour_unseen_rows(student):
    trainer = trained(toy_rows(64), student, keep_ratio=0.25, num_train_epochs=3, learning_rate=1e-3)
    assert len({each["index"] for each in kept(trainer)}) >= 43  # of 48; chance gives 37


@pytest.mark.parametrize("share", [0.0, 0.1, 0.4])
def test_the_mixture_finds_the_junk_share(share):
    rng = np.random.default_rng(0)
    values = np.where(rng.random(256) < share, rng.normal(0, 1, 256), rng.gamma(8, 1.5, 256))
    mixture = Mixture.fit(values.tolist(), rng.normal(0, 1, 96).tolist())
    assert mixture.can_tell(False) and mixture.junk_share == pytest.approx(share, abs=0.06)
    assert mixture.splits[0].junk_probability(1000) < 0.01


@pytest.mark.parametrize("junk, least, most", [(0.0, 0, 0.075), (0.3, 0.25, 0.35)])
def test_a_weak_student_rejects_under_half_of_the_answers_that_it_does_not_know(junk, least, most):
    rng = np.random.default_rng(0)
    is_like_a_decoy = rng.random(512) < junk + 0.15 * (1 - junk)
    values = np.where(is_like_a_decoy, rng.normal(0, 1, 512), rng.gamma(4, 0.6, 512))
    mixture = Mixture.fit(values.tolist(), rng.normal(0, 1, 128).tolist())
    assert mixture.can_tell(False)
    assert least <= np.mean([mixture.splits[0].junk_probability(value) > 0.4 for value in values]) <= most


def history_of(values, decoys):
    return GateHistory({Cause.UNRELATED: [(0, value) for value in values]}, [(0, value) for value in decoys])


@pytest.mark.parametrize("seed", range(8))
def test_much_junk_that_lies_a_little_above_the_decoys_does_not_blind_the_gate(seed):
    rng = np.random.default_rng(seed)
    junk, sound = rng.normal(1, 3.1, 120), rng.gamma(4, 4.5, 80)
    mixture = history_of(rng.permutation([*junk, *sound]), rng.normal(0, 3, 96)).mixture(is_prose=True)
    rejected = [np.mean([mixture.splits[0].junk_probability(value) > 0.4 for value in each]) for each in (junk, sound)]
    assert mixture.can_tell(False) and rejected[0] > 0.75 and rejected[1] < 0.15


def test_small_talk_is_not_taken_for_a_dirty_pool():
    rng = np.random.default_rng(0)
    history = history_of(rng.normal(0, 3, 200) + rng.exponential(3.5, 200), rng.normal(0, 3, 96))
    mixture = history.mixture(is_prose=True)
    assert mixture == history.mixture(is_prose=False) and mixture.junk_share > 0.25 and not mixture.can_tell(False)


def test_tasks_that_the_student_cannot_do_leave_the_gate_on_for_the_others():
    rng, kinds = np.random.default_rng(0), np.arange(300) % 3
    values, decoys = rng.normal(8.0 * (kinds == 1), 1), rng.normal(0, 1, 300)
    mixture = Mixture.fit(values.tolist(), decoys.tolist(), kinds.tolist(), kinds.tolist())
    assert mixture.can_tell(False) and mixture.splits[2].junk_probability(-1.0) == 0
    assert mixture.telling_split(2, 1) is mixture.splits[1]


def test_sure_winners_are_left_to_the_training_pass_and_the_same_rows_win(student, monkeypatch):
    def run():
        trainer = trained(toy_rows(128), student, keep_ratio=0.5, learning_rate=0.0, per_device_train_batch_size=8)
        assert all(each["ifd"] and each["rifd"] for each in log(trainer))
        return {each["index"] for each in kept(trainer)}, sum(
            each["tokens_scored"] for each in log(trainer, "steps")[1:]
        )

    winners, tokens = run()
    monkeypatch.setattr(Selector, "favoured", lambda *_: set())
    winners_when_all_are_read, more_tokens = run()
    assert len(winners - winners_when_all_are_read) <= 2 and tokens < 0.9 * more_tokens


def test_a_dirty_pool_still_fills_its_batches(student):
    trainer = trained(toy_rows(128, spoiled=0.25), student, keep_ratio=0.5, per_device_train_batch_size=8)
    assert len(kept(trainer)) >= 62


def test_echoes_and_loops():
    asked = "Describe the planet Mars in a sentence."
    assert is_echo(asked, asked.upper()) and is_echo(asked, "Describe the planet")
    assert not is_echo(asked, "The planet Mars is cold and red.")
    assert is_loop((*range(30), *(7, 8, 9) * 8)) and not is_loop((*range(30), *range(30)))


def test_rows_that_are_trained_on_calibrate_the_loss_of_those_that_are_not(student):
    rows = toy_rows(160)
    trainer = trained(
        rows,
        student,
        keep_ratio=0.5,
        learning_rate=0.0,
        per_device_train_batch_size=8,
        save_steps=10,
        save_strategy="steps",
    )
    state = json.loads(Path(trainer.args.output_dir, "checkpoint-10", "curation_state.json").read_text())["examiner"]
    assert len(state["answer_pairs"]) >= 80 > len(state["pairs"])
    exact = srt.score(student, rows)["loss_response"]
    losses = [(each["loss_response"], exact[each["index"]]) for each in log(trainer) if each["reason"] == "outranked"]
    logged, true = np.exp(np.median(losses, axis=0))
    assert logged == pytest.approx(true, rel=0.1)
