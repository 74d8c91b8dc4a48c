import os

from helpers import ROOT, run_python


def test_gpu_check_passes_at_a_tiny_size_with_no_models_at_hand(tmp_path):
    offline = os.environ | {"HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    table = run_python(ROOT / "benchmarks/gpu_check.py", "--tiny", env=offline).stdout
    parts = (
        "Scores",
        "Gradient by our",
        "Gradient by TRL's",
        "Resume",
        "peak memory",
        "four passes",
        "multi-turn: time",
    )
    assert [part for part in parts if part not in table] == [] and "FAILED" not in table
