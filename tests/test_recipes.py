"""The recipes and examples, and TRL's own script."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import trl
import wandb_files
from accelerate.commands.config.config_args import load_config_from_file
from helpers import ROOT, completions, read_lines, run_python, toy_rows, write_lines

from srt import SRTTrainer
from srt.models import load_model

SMALL = ["--max_steps", 2, "--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    return write_lines(tmp_path / "rows.jsonl", toy_rows(16))


def run_script(path, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(path), *map(str, arguments)])
        runpy.run_path(str(path), run_name="__main__")


def test_the_recipe_under_accelerate_logs_offline_without_a_login(student, data, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB")}
    launch = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "accelerate_configs/cpu.yaml"]
    flags = ["--model_name_or_path", student, "--dataset_name", data, "--output_dir", "out", *SMALL]
    result = run_python(*launch, ROOT / "recipes/alpaca_7b.py", *flags, env=environment | {"HOME": str(tmp_path)})
    assert "wandb sync" in result.stderr
    assert any(
        "scores/ifd_kept.values" in line for line in wandb_files.history(next(Path("out/wandb").glob("offline-*")))
    )
    assert load_model("out").peft_config


@pytest.mark.parametrize("recipe", ["alpaca_7b", "wizardlm_7b", "wizardlm_13b"])
@pytest.mark.parametrize("baseline", [False, True])
def test_each_recipe_and_its_baseline(student, data, recipe, baseline):
    Path("small.yaml").write_text(f"model_name_or_path: {student}\nreport_to: none\noutput_dir: out\n")
    run_script(
        ROOT / f"recipes/{recipe}.py", "--config", "small.yaml", "--dataset_name", data, "--baseline", baseline, *SMALL
    )
    assert Path("out/adapter_model.safetensors").exists() and Path("out/curation").exists() != baseline
    assert "### Response" in Path("out/chat_template.jinja").read_text()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a GPU")
def test_the_default_model_is_not_downloaded_without_a_gpu(data):
    with pytest.raises(SystemExit, match="make demo"):
        run_script(ROOT / "recipes/alpaca_7b.py")


@pytest.mark.parametrize("example", ["with_trainer", "with_callback"])
def test_examples(student, data, example):
    run_script(ROOT / f"examples/{example}.py", student, data)
    assert [each["status"] for each in read_lines(f"runs/{example}/curation/decisions.jsonl")] == ["ok"] * 16


def test_trls_own_script_with_the_trainer_swapped(student, data, monkeypatch):
    completions(toy_rows(16)).to_parquet("repository/train.parquet")
    monkeypatch.setattr(trl, "SFTTrainer", SRTTrainer)
    flags = [
        "--model_name_or_path",
        student,
        "--dataset_name",
        "repository",
        "--output_dir",
        "out",
        "--use_cpu",
        *SMALL,
    ]
    run_script(Path(trl.__file__).parent / "scripts/sft.py", *flags)
    assert len(read_lines("out/curation/decisions.jsonl")) == 8


@pytest.mark.parametrize("path", sorted(ROOT.glob("accelerate_configs/*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_config(path):
    assert load_config_from_file(str(path)).num_processes >= 1
