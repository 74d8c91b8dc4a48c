"""Two real processes."""

from collections import Counter
from importlib.util import find_spec

import pytest
import ranks
import torch
from helpers import read_lines, run_python

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed isn't installed")

SAME_AS_ONE = ["filter", "reweight", "one_row_kept", "empty_steps", "tiny", "callback"]
TAUGHT = ["teacher", "share", "review"]
RESUMED = {"resumed": "filter", "resumed_callback": "callback"}


def outcome(folder, name, rank=0):
    return read_lines(folder / name / "curation" / "decisions.jsonl"), torch.load(folder / f"{name}-{rank}.pt")


def story(decisions):
    return [(each["step"], each["index"], each["reason"]) for each in decisions]


def assert_both_ranks_wait_for_the_teacher(folder):
    share, review = ([each for each in outcome(folder, name)[0] if each["weight"]] for name in ("share", "review"))
    rewrites = Counter(each["step"] for each in share if each["origin"] == "rewrite")
    assert len(rewrites) == 12 and min(rewrites.values()) >= 3  # an epoch's last batch has 5 rows, and the others 8
    expected = {(place, "rewrite" if row["spoiled"] else "original") for place, row in enumerate(ranks.ROWS)}
    assert {(each["index"], each["origin"]) for each in review} == expected
    for name in ("share", "review"):
        assert torch.equal(outcome(folder, name)[1], outcome(folder, name, rank=1)[1])


@pytest.mark.parametrize(
    "backend", ["ddp", "fsdp", *(pytest.param(name, marks=needs_deepspeed) for name in ("zero2", "zero3"))]
)
def test_two_ranks_do_what_one_does(student, tmp_path, backend):
    one, two = tmp_path / "one", tmp_path / "two"
    resumed = {} if backend == "fsdp" else RESUMED  # transformers can't resume a model that is sharded as it loads
    run_python(ranks.__file__, student, two, backend, *SAME_AS_ONE, *resumed, "observe", *TAUGHT, processes=2)
    for name in SAME_AS_ONE:
        ranks.run(student, one, "alone", name)
        (expected, expected_weights), (decisions, weights) = outcome(one, name), outcome(two, name, rank=1)
        assert story(decisions) == story(expected), name
        torch.testing.assert_close(
            weights, expected_weights, atol=1e-5, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )
    for name, unbroken in resumed.items():
        assert outcome(two, name)[0] == outcome(two, unbroken)[0]
        assert torch.equal(outcome(two, name)[1], outcome(two, unbroken)[1])
    assert len(outcome(two, "observe")[0]) == 80
    teacher = read_lines(two / "teacher" / "curation" / "steps.jsonl")[-1]["teacher"]
    assert teacher["calls"] == 5 and teacher["trained_on"] >= 4
    assert_both_ranks_wait_for_the_teacher(two)


def test_an_error_on_one_rank_ends_the_job(student, tmp_path):
    result = run_python(ranks.__file__, student, tmp_path, "ddp", "error", processes=2, check=False)
    assert result.returncode and "Killed" in result.stderr
