"""What a recipe makes of its flags and of the machine."""

import os
import sys

import psutil
import pytest
import torch
from helpers import ROOT, run_python, toy_rows

from srt.data.files import load_data
from srt.recipe import hardware
from srt.recipe.settings import QLORA, complete, fit_to_teacher_budget, parse


@pytest.fixture
def parsed(monkeypatch):
    def with_flags(flags):
        monkeypatch.setattr(sys, "argv", ["recipe", *flags.split()])
        return parse({})

    return with_flags


@pytest.fixture
def gpu(monkeypatch):
    """Makes torch report a GPU, whose bf16 may be emulated."""

    def plug_in(native_bf16):
        monkeypatch.setattr(hardware, "has_accelerator", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(
            torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or native_bf16
        )

    return plug_in


@pytest.mark.parametrize("processes", [1, 2, 3, 5, 6, 8, 16, 64, 128])
def test_the_global_batch_stays_128(monkeypatch, processes):
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    settings = complete({}, QLORA)
    total = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"] * processes
    assert total == pytest.approx(128, abs=2 if 128 % processes else 0)


def test_batch_flags_are_kept(parsed, tmp_path):
    assert parsed("--per_device_train_batch_size 16")[1].gradient_accumulation_steps == 8
    (tmp_path / "config.yaml").write_text("gradient_accumulation_steps: 3\nlearning_rate: 1e-3\n")
    args = parsed(f"--config {tmp_path}/config.yaml")[1]
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps, args.learning_rate) == (4, 3, 1e-3)


@pytest.mark.parametrize(
    "native_bf16, given, expected",
    [
        (True, {}, (True, False, "bfloat16")),
        (False, {}, (False, True, "float16")),
        (True, {"fp16": True}, (False, True, "float16")),
        (False, {"bf16": True}, (True, False, "bfloat16")),
        (True, {"bf16": False}, (False, False, "float32")),
        (False, {"use_peft": False}, (False, True, "float32")),
        (False, {"dtype": "float32"}, (False, True, "float32")),
    ],
)
def test_precision_suits_the_gpu(gpu, native_bf16, given, expected):
    gpu(native_bf16)
    settings = complete(given, QLORA)
    assert (settings["bf16"], settings["fp16"], settings["dtype"]) == expected


@pytest.mark.parametrize("flags, expected", [("", True), ("--gradient_checkpointing false", False)])
def test_checkpointing_is_on_for_a_gpu_unless_refused(parsed, monkeypatch, flags, expected):
    monkeypatch.setattr(hardware, "has_accelerator", lambda: True)
    assert parsed(f"--bf16 false {flags}")[1].gradient_checkpointing is expected


def test_the_baseline_trains_on_every_row(parsed):
    assert parsed("")[1].drop_duplicates
    args = parsed("--baseline --keep_ratio 0.25 --teacher_model any --min_ifd 0.3 --response_column reply")[1]
    assert (args.curation_mode, args.keep_ratio, args.response_column) == ("off", 1, "reply")
    assert not (args.teacher_model or args.rewrite_share or args.drop_duplicates or args.min_ifd)


@pytest.mark.parametrize(
    "flags, rows, share, calls, steps",
    [
        ("", 2000, 1, 2500, 24),
        ("", 100, 1, 2500, 3),
        ("--teacher_max_calls 1280 --rewrite_share 0.5", 2000, 0.5, 1280, 24),
        ("--max_steps 7", 100, 1, 2500, 7),
        ("--num_train_epochs 1", 100, 1, 2500, -1),
        ("--rewrite_share 0", 100, 0, 1000, -1),
        ("--curation_mode observe", 100, 0, 1000, -1),
    ],
)
def test_a_teacher_brings_the_papers_small_data_schedule(parsed, flags, rows, share, calls, steps):
    script, args, _ = parsed(f"--teacher_model any {flags}")
    fit_to_teacher_budget(script, args, load_data(toy_rows(rows)))
    assert (args.rewrite_share, args.teacher_max_calls, args.max_steps) == (share, calls, steps)


def test_help_shows_the_recipes_defaults(parsed, capsys):
    with pytest.raises(SystemExit):
        parsed("--help")
    assert "(default: 2048)" in " ".join(capsys.readouterr().out.split())


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("chosen", [{}, {"OMP_NUM_THREADS": "1"}], ids=str)
def test_the_launchers_single_thread_is_undone_but_not_the_users(tmp_path, chosen):
    script = tmp_path / "threads.py"  # importing the package would take three times as long
    script.write_text(f"exec(open({hardware.__file__!r}).read()); use_every_core(); print(torch.get_num_threads())")
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | chosen
    result = run_python("-m", "accelerate.commands.launch", script, env=environment, cwd=ROOT)
    assert int(result.stdout) == (1 if chosen else psutil.cpu_count(logical=False))
