"""The recipes and examples, and TRL's own script."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import trl
import wandb_files
from accelerate.commands.config.config_args import load_config_from_file
from families import save_family
from helpers import ROOT, chats, command, completions, read_lines, run_python, toy_rows, write_lines
from safetensors.torch import load_file
from scripted_server import between
from test_teachers import ROWS, TRUTH

from srt import SRTTrainer
from srt.models import load_model

SMALL = ["--max_steps", 2, "--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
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
    assert Path("out/adapter_model.safetensors").exists()
    assert any(step["tokens_scored"] for step in read_lines("out/curation/steps.jsonl")) != baseline
    assert "### Response" in Path("out/chat_template.jinja").read_text()


def run_recipe(student, data, *flags):
    given = ["--model_name_or_path", student, "--dataset_name", data, "--output_dir", "out", "--report_to", "none"]
    run_script(ROOT / "recipes/alpaca_7b.py", *given, *SMALL, *flags)


def evaluation_losses(run):
    history = json.loads(Path(run, "trainer_state.json").read_text())["log_history"]
    return [line["eval_loss"] for line in history if "eval_loss" in line]


def test_part_of_a_file_is_held_out(student, data, capsys):
    run_recipe(student, data, "--eval_size", 0.25)
    held_out = read_lines("out/curation/held_out.jsonl")
    assert len(held_out) == 4 and evaluation_losses("out")
    assert not any(each["row"] in held_out for each in read_lines("out/curation/rows.jsonl"))
    command("compare", "out", student, "--data", "out/curation/held_out.jsonl", "--max_new_tokens", 4)
    assert "aren't held out" not in capsys.readouterr().err


def test_an_evaluation_file_in_fp16(student, data, tmp_path):
    run_recipe(student, data, "--eval_file", write_lines(tmp_path / "other.jsonl", toy_rows(3, 1)), "--fp16", True)
    assert evaluation_losses("out")
    assert {each.dtype for each in load_file("out/adapter_model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--eval_strategy steps", "--eval_size 0.05"),
        ("--eval_size 16", "a count below 16"),
        ("--eval_size 2 --eval_file other.jsonl", "not both"),
        ("--compare_baseline --baseline", "Drop --baseline"),
    ],
)
def test_mistakes_get_a_message(student, data, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_recipe(student, data, *flags.split())


def test_with_a_teacher_only_rewrites_are_trained_on(student, tmp_path, server, monkeypatch):
    def in_both_phases(prompt):
        asked = between(prompt, "instruction")
        if "[New Instruction]" in prompt:
            return f"[New Instruction] {asked} [End] [New Answer] {TRUTH[asked]} [End]"
        mood = "" if "happy" in between(prompt, "answer") else " It is happy."  # a correction must differ
        return f"[Verdict] wrong\n[Better Answer] {TRUTH[asked].partition('.')[0]}.{mood} [End]"

    monkeypatch.chdir(tmp_path)
    data, server.script = write_lines(tmp_path / "rows.jsonl", ROWS), in_both_phases
    flags = ["--model_name_or_path", student, "--dataset_name", data, "--output_dir", "out", "--report_to", "none"]
    run_script(ROOT / "recipes/alpaca_7b.py", *flags, *SMALL[2:], *server.flags, "--teacher_max_calls", 20)
    kept = [each for each in read_lines("out/curation/decisions.jsonl") if each["decision"] == "kept"]
    assert {each["origin"] for each in kept} == {"rewrite"} and max(each["step"] for each in kept) == 6


def test_a_baseline_is_resumed_only_for_its_own_run(student, data):
    def baseline_run(*flags):
        run_recipe(student, data, "--compare_baseline", "--save_steps", 1, *flags)
        return json.loads(Path("out/curation/comparison.json").read_text())["b"]["run"]

    first = baseline_run()
    assert baseline_run("--resume_from_checkpoint", True) == first != baseline_run("--learning_rate", 1e-3)


def test_two_processes_compare_gemma_with_its_baseline(data, tmp_path):
    """Gemma 3 has a vision tower, which text leaves without gradients."""
    chats(toy_rows(32)).to_json("chats.jsonl")
    flags = ["--model_name_or_path", save_family("gemma3", tmp_path / "gemma"), "--dataset_name", "chats.jsonl"]
    flags += ["--output_dir", "out", "--load_in_4bit", False, "--compare_baseline", *SMALL]
    flags += ["--gradient_checkpointing", True]  # with it, DDP looks for unused parameters only if it is told to
    result = run_python(ROOT / "recipes/alpaca_7b.py", *flags, processes=2)
    comparison = json.loads(Path("out/curation/comparison.json").read_text())
    assert comparison["format_version"] == 1 and result.stdout.count(comparison["verdict"]) == 1
    curated, baseline = (comparison[side]["spending"] for side in "ab")
    assert curated["steps"] == baseline["steps"] == 2 and curated["tokens_scored"] > baseline["tokens_scored"] == 0
    (logged,) = Path("out/wandb").glob("offline-*")
    assert {"eval/loss", "comparison/loss_low"} <= {name for line in wandb_files.history(logged) for name in line}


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
