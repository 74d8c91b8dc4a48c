"""Paths that only a GPU takes."""

from importlib.util import find_spec

import pytest
import torch
from helpers import ROOT, assert_same_weights, read_lines, run_python, tiny, tokenizer, toy_rows, trained, write_lines

import srt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_scores_match_the_cpus(dtype, tolerance):
    models = (tiny(), tiny().to("cuda", dtype))
    cpu, gpu = (list(srt.score(model, toy_rows(200), tokenizer())["loss_response"]) for model in models)
    assert gpu == pytest.approx(cpu, abs=tolerance)


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="the trainer would spread its batch over all GPUs")
def test_training_matches_the_cpus():
    options = {"selection_policy": "random", "keep_ratio": 0.5}
    assert_same_weights(*(trained(toy_rows(32), use_cpu=each, **options) for each in (True, False)), tolerance=1e-3)


@pytest.mark.parametrize("config", ["single_gpu", "multi_gpu", "fsdp2", "deepspeed_zero2", "deepspeed_zero3"])
def test_the_recipe_under_each_launcher_config(student, tmp_path, config):
    processes = 1 if config == "single_gpu" else 2
    if torch.cuda.device_count() < processes or ("deepspeed" in config and not find_spec("deepspeed")):
        pytest.skip("it needs two GPUs, and DeepSpeed for ZeRO")
    launch = ["--config_file", ROOT / f"accelerate_configs/{config}.yaml", "--num_processes", processes]
    flags = ["--model_name_or_path", student, "--dataset_name", write_lines(tmp_path / "rows.jsonl", toy_rows(45))]
    flags += ["--output_dir", tmp_path, "--num_train_epochs", 1, "--gradient_accumulation_steps", 2]
    flags += ["--load_in_4bit", "gpu" in config]
    run_python("-m", "accelerate.commands.launch", *launch, ROOT / "recipes/alpaca_7b.py", *flags)
    assert sorted(each["index"] for each in read_lines(tmp_path / "curation/decisions.jsonl")) == list(range(45))
