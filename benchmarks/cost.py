"""What curation costs over `curation_mode="off"`, and how true its estimated scores are.

    OMP_NUM_THREADS=1 python benchmarks/cost.py DATA [--only PREFIX ...]

Activation checkpointing is on, as in the recipes. Times are processor time.
"""

import time
from functools import partial
from unittest.mock import patch

import common
import numpy as np
import real_pools
from scipy.stats import spearmanr

import srt
from srt.curation.curator import Curator

SIZES = {"alpaca": 512, "wizardlm": 96, "multi_turn": 77, "code": 96}
ARMS = {"off": {"curation_mode": "off"}, "defaults": {}, "half": {"keep_ratio": 0.5}}


def trained(rows, **options):
    config = srt.SRTConfig(**common.settings(**options))
    parts = {"processing_class": common.tokenizer(), "peft_config": common.lora()}
    trainer = srt.SRTTrainer(common.student(), config, train_dataset=rows, **parts)
    started = time.process_time()
    trainer.train()
    return trainer, time.process_time() - started


def cost(rows, **options):
    """The first step also warms the checks up. That is a fixed cost, so the later steps are given apart."""
    trainer, seconds = trained(rows, activation_checkpointing=True, **options)
    lengths = dict(zip(trainer.train_dataset["srt_index"], map(len, trainer.train_dataset["input_ids"]), strict=True))
    first, *later = common.log(trainer, "steps")
    drawn = sum(lengths.get(each["index"], 0) for each in common.log(trainer) if each["step"] > 1)
    scored = sum(step["tokens_scored"] for step in later)
    return {
        "seconds": seconds,
        "tokens_scored": (first["tokens_scored"] + scored) / sum(lengths.values()),
        "tokens_scored_later": scored / drawn,
        "curation_share_later": sum(step["seconds"] for step in later) / sum(step["step_seconds"] for step in later),
    }


def truth(rows):
    """Each window is also scored in full, by the student as it then is. Half the rows are outranked."""
    exact, step = {}, Curator.step

    def scored_step(curator, window):
        exact.update({each.index: vars(each) for each in curator.examiner.scorer.score(window.samples)})
        return step(curator, window)

    with patch.object(Curator, "step", scored_step):
        trainer, _ = trained(rows, keep_ratio=0.5)
    logged = [each for each in common.log(trainer) if each["ifd"] is not None]
    result = {}
    for name in ("ifd", "rifd", "loss_response", "bits_per_byte"):
        ours, true = np.array([(each[name], exact[each["index"]][name]) for each in logged]).T
        ours, true = np.exp((ours, true)) if name == "loss_response" else (ours, true)  # as perplexity
        result[name] = {"median": np.median(ours), "exact": np.median(true), "rank": spearmanr(ours, true)[0]}
    return result


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="Take the runs whose names start with these, in turn.")
    flags = parser.parse_args()
    results, plan = common.Results(flags.results / "cost"), {}
    for shape, size in SIZES.items():
        rows = real_pools.by_shape(flags.data, shape)[:size]
        plan[f"truth.{shape}"] = partial(truth, rows[:256])
        plan |= {
            f"cost.{shape}.{arm}": partial(cost, rows, **options) for arm, options in ARMS.items() if shape != "code"
        }
    for name in (name for prefix in flags.only for name in plan if name.startswith(prefix)):
        print(name, results.measure(name, plan[name]))
