"""What curation costs over `curation_mode="off"`, and how true its estimated scores are.

    OMP_NUM_THREADS=1 python benchmarks/cost.py DATA [--only PREFIX ...]

Activation checkpointing is on, as in the recipes. Times are processor time.
"""

import time
from functools import partial

import common
import numpy as np
import real_pools
from scipy.stats import spearmanr

import srt

SIZES = {"alpaca": 256, "wizardlm": 32, "multi_turn": 32, "code": 96}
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
    """With a learning rate of 0, the run's student also gives the exact scores. Half the rows are outranked."""
    trainer, _ = trained(rows, learning_rate=0.0, keep_ratio=0.5)
    exact = srt.score(trainer.model, rows, common.tokenizer(), max_length=trainer.args.max_length).to_list()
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
        plan[f"truth.{shape}"] = partial(truth, rows)
        plan |= {
            f"cost.{shape}.{arm}": partial(cost, rows, **options) for arm, options in ARMS.items() if shape != "code"
        }
    for name in (name for prefix in flags.only for name in plan if name.startswith(prefix)):
        print(name, results.measure(name, plan[name]))
