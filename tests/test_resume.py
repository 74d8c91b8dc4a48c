import json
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
