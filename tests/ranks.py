"""Runs that test_distributed.py makes on one process and on two: python ranks.py STUDENT FOLDER BACKEND NAME..."""

import os
import sys
import time
from pathlib import Path

import torch
from helpers import Patient, completions, settings, toy_rows
from test_resume import KillAt, Killed
from transformers import AutoModelForCausalLM, set_seed
from transformers.distributed import DistributedConfig
from trl import SFTConfig, SFTTrainer

from srt import Rewrite, SRTCallback, SRTTrainer
from srt.curation import schedule

RANKS = int(os.environ.get("WORLD_SIZE", 1))
ROWS = toy_rows(45, spoiled=0.3)


def only_the_first(candidates):
    return [1.0] + [None] * (len(candidates) - 1)


def nothing_in_some_windows(candidates):
    return [None if candidates[0].sample.index % 2 else 1.0] * len(candidates)


def slow(request):
    time.sleep(0.15)
    return Rewrite(request.row["truth"], corrects=True) if request.row["spoiled"] else None


RUNS = {
    "filter": (ROWS, {"keep_ratio": 0.5}),
    "reweight": (ROWS, {"curation_mode": "reweight"}),
    "observe": (ROWS[:40], {"curation_mode": "observe", "keep_ratio": 0.5}),
    "one_row_kept": (ROWS, {"policy": only_the_first}),
    "empty_steps": (ROWS, {"policy": nothing_in_some_windows}),
    "tiny": (toy_rows(3), {}),
    "callback": (ROWS, {"keep_ratio": 0.5}),
    "resumed": (ROWS, {"keep_ratio": 0.5}),
    "resumed_callback": (ROWS, {"keep_ratio": 0.5}),
    "teacher": (ROWS, {"teacher": lambda request: Rewrite(request.row["truth"]), "teacher_max_calls": 5}),
    "share": (ROWS, {"teacher": slow, "rewrite_share": 0.5}),
    "review": (ROWS, {"teacher": slow, "reflect_on": ["misaligned", "suspect"]}),
    "error": (ROWS, {}),
}


def build(student, folder, backend, name):
    set_seed(0)
    rows, options = RUNS[name]
    sharding = {"distributed_config": DistributedConfig(fsdp_size=RANKS)} if backend == "fsdp" else {}
    model = AutoModelForCausalLM.from_pretrained(student, **sharding)
    fields = {"per_device_train_batch_size": 4 // RANKS, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    fields |= {"save_strategy": "steps", "save_steps": 2} if "resumed" in name else {}
    if backend.startswith("zero"):
        sizes = (
            "train_batch_size",
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        )
        fields["deepspeed"] = dict.fromkeys(sizes, "auto") | {"zero_optimization": {"stage": int(backend[-1])}}
    args = SFTConfig(**settings(output_dir=str(folder / name), learning_rate=0.01, **fields))
    if "callback" in name:
        trainer = SFTTrainer(model, args, train_dataset=completions(rows))
        trainer.add_callback(SRTCallback(trainer, train_dataset=completions(rows), **options))
        return trainer
    return SRTTrainer(model, args, train_dataset=rows, callbacks=[Patient()] * (name == "teacher"), **options)


def whole(parameter):
    if hasattr(parameter, "ds_id"):
        parameter.all_gather()
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter


def run(student, folder, backend, name):
    trainer = build(student, folder, backend, name)
    if "resumed" in name or (name == "error" and trainer.args.process_index == 1):
        trainer.add_callback(KillAt(5))
    try:
        trainer.train()
    except Killed:
        if name == "error":
            raise
        trainer = build(student, folder, backend, name)
        trainer.train(resume_from_checkpoint=True)
    tensors = list(map(whole, trainer.model.parameters()))
    torch.save(
        torch.cat([each.detach().flatten().cpu() for each in tensors]),
        folder / f"{name}-{trainer.args.process_index}.pt",
    )


if __name__ == "__main__":
    student, folder, backend, *names = sys.argv[1:]
    schedule._WAIT_SECONDS = 0.05  # so that one wait for the slow teacher takes the ranks several rounds
    for name in names:
        run(student, Path(folder), backend, name)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
