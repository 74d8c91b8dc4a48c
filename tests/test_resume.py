import json
import shutil
import signal
import time
from collections import Counter

import pytest
import torch
from helpers import (
    Patient,
    assert_same_weights,
    completions,
    curated,
    kept,
    log,
    lora,
    sft_config,
    tiny,
    tokenizer,
    toy_rows,
    trained,
)
from transformers import TrainerCallback, set_seed
from trl import SFTTrainer

from srt import Rewrite, SRTCallback, SRTTrainer

ROWS = toy_rows(45, spoiled=0.3)
SAVING = {"save_strategy": "steps", "save_steps": 2}


class Killed(Exception):
    pass


class KillAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, _, state, *__, **___):
        if state.global_step == self.step:
            raise Killed


def interrupt(trainer, step):
    trainer.add_callback(KillAt(step))
    with pytest.raises(Killed):
        trainer.train()


@pytest.mark.parametrize(
    "door, step, config, options",
    [
        ("trainer", 1, {}, {}),
        ("trainer", 5, {}, {}),
        ("trainer", 7, {}, {}),
        ("callback", 5, {}, {}),
        ("callback", 9, {}, {}),
        ("trainer", 3, {"packing": True, "per_device_train_batch_size": 1}, {}),
        ("trainer", 9, {}, {"curation_mode": "reweight"}),
        ("trainer", 9, {}, {"curation_mode": "observe"}),
        ("stream", 9, {"max_steps": 12}, {}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(student, tmp_path, door, step, config, options):
    def build(name):
        set_seed(0)
        fields = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        args = sft_config(
            output_dir=str(tmp_path / name), optim="adamw_torch", learning_rate=1e-3, **fields | SAVING | config
        )
        data = completions(ROWS).to_iterable_dataset() if door == "stream" else completions(ROWS)
        if door != "callback":
            return SRTTrainer(student, args, train_dataset=data, peft_config=lora(0.1), keep_ratio=0.5, **options)
        trainer = SFTTrainer(student, args, train_dataset=data, peft_config=lora(0.1))
        trainer.add_callback(SRTCallback(trainer, train_dataset=data, keep_ratio=0.5))
        return trainer

    unbroken = build("unbroken")
    unbroken.train()
    interrupt(build("broken"), step)
    resumed = build("broken")
    resumed.train(resume_from_checkpoint=True)
    assert_same_weights(unbroken, resumed, tolerance=0)
    assert log(unbroken) == log(resumed) and log(unbroken, "rows") == log(resumed, "rows")


def test_resuming_a_finished_run_changes_nothing(tmp_path):
    finished = trained(ROWS, output_dir=str(tmp_path), **SAVING)
    decisions, again = log(finished), curated(ROWS, output_dir=str(tmp_path), **SAVING)
    again.train(True)
    assert_same_weights(finished, again, tolerance=0)
    assert log(again) == decisions


def test_no_reply_is_paid_for_twice_and_no_rewrite_is_lost_or_doubled(student, tmp_path):
    asked = []

    def build():
        def teacher(request):
            asked.append(request.index)
            return Rewrite(request.row["truth"])

        saving = SAVING | {"save_steps": 4, "output_dir": str(tmp_path), "num_train_epochs": 2}
        return curated(ROWS, student, teacher=teacher, callbacks=[Patient()], learning_rate=1e-3, **saving)

    interrupt(first := build(), 7)
    accepted = {each["index"] for each in log(first, "rewrites") if each["verdict"] == "accepted"}
    (resumed := build()).train(True)
    assert len(asked) == len(set(asked))
    times = Counter((each["index"], each["epoch"]) for each in kept(resumed) if each["origin"] == "rewrite")
    assert accepted and all(times[index, 0] == 1 for index in accepted) and max(times.values()) == 1


@pytest.mark.parametrize(
    "change, cause",
    [({"data": ROWS[1:]}, "data"), ({"keep_ratio": 0.5}, "keep_ratio"), ({"words": tokenizer(bos=False)}, "tokenizer")],
)
def test_another_run_is_refused(tmp_path, change, cause):
    options = {"data": ROWS, "output_dir": str(tmp_path), "max_steps": 2, **SAVING}
    decisions = log(first := trained(**options))
    with pytest.raises(ValueError, match=f"the {cause} has changed.*Change it back"):
        curated(**options | change).train(True)
    assert log(first) == decisions


def test_a_checkpoint_without_curation_is_refused(tmp_path):
    args = sft_config(output_dir=str(tmp_path), max_steps=2, **SAVING)
    SFTTrainer(tiny(), args, train_dataset=completions(ROWS), processing_class=tokenizer()).train()
    with pytest.raises(ValueError, match="no curation state"):
        curated(ROWS, output_dir=str(tmp_path)).train(True)


def test_a_newer_format_is_refused(tmp_path):
    trained(ROWS, output_dir=str(tmp_path), max_steps=2, **SAVING)
    state = tmp_path / "checkpoint-2" / "curation_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="newer srt"):
        curated(ROWS, output_dir=str(tmp_path)).train(True)


def test_a_full_disk_is_named_and_the_last_checkpoint_stays_good(tmp_path, monkeypatch):
    options, save = {"output_dir": str(tmp_path), "save_total_limit": 1, **SAVING}, torch.save
    with monkeypatch.context() as patch:
        patch.setattr(
            torch, "save", lambda value, path: save(value, "/dev/full" if "checkpoint-4" in str(path) else path)
        )
        with pytest.raises(OSError, match=r"checkpoint-4 failed.*Make room"):
            trained(ROWS, **options)
    (resumed := curated(ROWS, **options)).train(True)
    assert_same_weights(resumed, trained(ROWS), tolerance=0)


def steps_logged(trainer):
    return [each["step"] for each in log(trainer, "steps")]


def test_a_run_that_died_early_does_not_take_an_earlier_runs_weights(tmp_path):
    options = {"output_dir": str(tmp_path), **SAVING}
    trained(ROWS, learning_rate=0.5, **options)
    interrupt(curated(ROWS, **options), 1)
    (resumed := curated(ROWS, **options)).train(True)
    assert_same_weights(resumed, trained(ROWS), tolerance=0)
    assert steps_logged(resumed) == list(range(1, 13))


@pytest.mark.parametrize("dies_at", [3, 5])
def test_steps_that_a_resume_went_back_on_are_not_resumed_from(tmp_path, dies_at):
    options = {"output_dir": str(tmp_path), **SAVING}
    first = trained(ROWS, max_steps=12, **options)
    decisions = log(first)
    (second := curated(ROWS, **options)).add_callback(KillAt(dies_at))
    with pytest.raises(Killed):
        second.train(str(tmp_path / "checkpoint-2"))
    starts = []

    class Watch(TrainerCallback):
        def on_train_begin(self, _, state, *__, **___):
            starts.append(state.global_step)

    third = curated(ROWS, callbacks=[Watch(), KillAt(7)], **options)
    with pytest.raises(Killed):
        third.train(True)
    assert starts == [dies_at - 1] and steps_logged(third) == list(range(1, 8))

    (fourth := curated(ROWS, **options)).train(str(tmp_path / "checkpoint-10"))  # named, it brings its own logs
    assert log(fourth) == decisions


@pytest.mark.parametrize("with_logs", [False, True])
def test_a_checkpoint_that_is_moved_brings_its_logs_or_says_so(tmp_path, capsys, with_logs):
    first = trained(ROWS, output_dir=str(tmp_path / "first"), **SAVING)
    shutil.copytree(tmp_path / "first/checkpoint-4", tmp_path / "copy/checkpoint-4")
    resumed = curated(ROWS, output_dir=str(tmp_path / "copy"))
    resumed.train(str(tmp_path / "first/checkpoint-4") if with_logs else True)
    assert_same_weights(first, resumed, tolerance=0)
    assert steps_logged(resumed) == list(range(1 if with_logs else 5, 13))
    assert ("The logs of steps 1 to 4 aren't in" in capsys.readouterr().err) != with_logs


@pytest.mark.parametrize("event", ["on_epoch_begin", "on_step_begin", "on_optimizer_step"])
def test_a_checkpoint_on_sigterm_logs_no_step_twice(tmp_path, event):
    """The trainer saves at its next event, which may lie in the middle of a step."""
    options = {"keep_ratio": 0.5, "num_train_epochs": 2}
    first = curated(ROWS, output_dir=str(tmp_path), enable_jit_checkpoint=True, **options)
    (manager,) = [each.jit_manager for each in first.callback_handler.callbacks if hasattr(each, "jit_manager")]

    def terminate(_, state, *__, **___):
        if state.global_step == 6:
            manager.kill_wait = 0
            signal.raise_signal(signal.SIGTERM)
            while not manager.is_checkpoint_requested:
                time.sleep(0.01)

    first.add_callback(type("Terminate", (TrainerCallback,), {event: staticmethod(terminate)}))
    first.train()
    assert first.state.global_step < 12
    (resumed := curated(ROWS, output_dir=str(tmp_path), **options)).train(True)
    assert log(resumed) == log(trained(ROWS, **options)) and steps_logged(resumed) == list(range(1, 13))


def test_another_failure_to_save_keeps_its_own_cause(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("Permission denied")

    monkeypatch.setattr(torch, "save", refuse)
    with pytest.raises(PermissionError, match="Earlier checkpoints are intact") as failure:
        trained(ROWS, output_dir=str(tmp_path), **SAVING)
    assert "Make room" not in str(failure.getrepr())


@pytest.mark.parametrize("is_stream", [False, True])
def test_repeats_are_still_known_after_a_resume(tmp_path, is_stream):
    data = completions(toy_rows(16) * 3)
    data = data.to_iterable_dataset() if is_stream else data
    options = {"drop_duplicates": True, "max_steps": 12, **SAVING}
    interrupt(curated(data, output_dir=str(tmp_path), **options), 5)
    (resumed := curated(data, output_dir=str(tmp_path), **options)).train(True)
    assert log(resumed) == log(trained(data, **options)) and len(kept(resumed)) == 16
