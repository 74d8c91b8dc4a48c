"""What each policy trains on, and what the student learns from it, over whole online runs.

    python benchmarks/selection.py DATA [--only PREFIX ...]

The gate was tuned on the last rows of each source. These runs use the first, or for clean Chinese the next.
Times are processor time, so run it with OMP_NUM_THREADS=1.
"""

import random
import time
from collections import Counter, defaultdict
from contextlib import nullcontext
from unittest.mock import patch

import common
import pools
from trl import SFTConfig, SFTTrainer

from srt import SRTConfig, SRTTrainer
from srt.scoring.scores import Scores
from srt.scoring.screen import Decoys, Screen

LARGE, SMALL = 640, 256
SEEDS = (0, 1, 2)
CLEAN_POOLS = ("gsm8k", "korean", "chinese", "two_labels", "chatml", "one_word", "long_context", "system_prompt")
ARMS = {
    "calibrated": {},
    "top_ifd": {"selection_policy": "top_ifd"},
    "random": {"selection_policy": "random"},
    "gate_then_random": {"policy": lambda candidates: [random.random() for _ in candidates]},
    "longest": {"selection_policy": "random", "policy": lambda rows: [len(each.sample.response_ids) for each in rows]},
    "defaults": {"keep_ratio": 1.0},
}


def pool(data, source, size, junk=0.0, kinds=pools.JUNK, seed=0, extra=()):
    is_chat = source in ("chatml", "system_prompt")
    rows = pools.source_rows(data, "alpaca" if is_chat else source)[seed * size : (seed + 1) * size - len(extra)]
    foreign = pools.source_rows(data, "alpaca" if source in ("chinese", "korean") else "chinese")
    rows = pools.plant(rows, junk, kinds, foreign, seed) + list(extra)
    system = pools.SYSTEM_PROMPT if source == "system_prompt" else None
    return [pools.as_messages(row, system) for row in rows] if source in ("chatml", "system_prompt") else rows


def unscored(_, samples, *__):
    """Arms that ignore scores aren't charged for them."""
    return [Scores.of(sample, [1.0] * 4) for sample in samples], [None] * len(samples), Decoys()


def run(data, source, arm, size=SMALL, seed=0, evaluate=False, **planting):
    rows = pool(data, source, size, seed=seed, **planting)
    tokenizer = common.tokenizer(common.STUDENT + ("-Instruct" if source == "chatml" else ""))
    options = {"keep_ratio": 0.25} | ARMS.get(arm, {})
    policy = options.pop("policy", None)
    parts = {"processing_class": tokenizer, "peft_config": common.lora()}
    model, started = common.student(), time.process_time()
    if arm == "stock":
        config = SFTConfig(**common.settings(seed=seed, padding_free=True))
        trainer = SFTTrainer(model, config, train_dataset=common.completions(rows), **parts)
    else:
        config = SRTConfig(**common.settings(seed=seed, **options))
        trainer = SRTTrainer(model, config, train_dataset=rows, policy=policy, **parts)
    with patch.object(Screen, "measure", unscored) if arm in ("random", "longest") else nullcontext():
        trainer.train()

    result = {"seconds": time.process_time() - started, "places": len(rows) * options["keep_ratio"]}
    if evaluate:
        result |= common.held_out_loss(trainer.model, data, tokenizer)
    if arm != "stock":
        decisions = common.log(trainer)
        kinds, categories = defaultdict(Counter), defaultdict(Counter)
        for decision in decisions:
            row = rows[decision["index"]]
            kinds[row["kind"]][decision["reason"]] += 1
            categories[row.get("category", "")][decision["reason"]] += 1
        kept = [decision for decision in decisions if decision["decision"] == "kept"]
        result |= {"kinds": kinds, "categories": categories, "tokens": sum(each["response_tokens"] for each in kept)}
    return result


def plan():
    """Each run's name and arguments."""
    for seed in SEEDS:
        for arm in ("calibrated", "random", "top_ifd", "gate_then_random", "longest"):
            yield f"noisy-alpaca-{arm}-{seed}", ("alpaca", arm, LARGE, seed, True), {"junk": 0.3}
        for arm in ("calibrated", "random"):
            yield f"clean-alpaca-{arm}-{seed}", ("alpaca", arm, LARGE, seed, True), {}
        yield f"fitting-{seed}", ("alpaca", "calibrated", LARGE, seed), {"extra": pools.fitting_refusals()[:32]}
    yield "clean-dolly", ("dolly", "calibrated", LARGE), {}
    for source in CLEAN_POOLS:
        yield f"clean-{source}", (source, "calibrated", SMALL, int(source == "chinese")), {}
    for source, size in (("dolly", 480), ("gsm8k", 320)):
        for arm in ("calibrated", "top_ifd"):
            yield f"noisy-{source}-{arm}", (source, arm, size), {"junk": 0.3}
    for source in ("korean", "chinese", "chatml"):
        yield f"blind-{source}", (source, "calibrated"), {"junk": 0.3}
    yield (
        "hard-kinds",
        ("alpaca", "calibrated", 320),
        {"junk": 0.24, "kinds": pools.HARD_JUNK, "extra": pools.wrong_language()},
    )
    yield "hard-60", ("alpaca", "calibrated"), {"junk": 0.6}
    yield "hard-alike", ("alike", "calibrated"), {"junk": 0.3}
    for name, junk in (("clean", 0.0), ("noisy", 0.3)):
        for arm in ("defaults", "stock"):
            yield f"whole-{name}-{arm}", ("alpaca", arm, 320, 0, True), {"junk": junk}


if __name__ == "__main__":
    from selection_tables import print_tables

    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="Take the runs whose names start with these, in turn.")
    flags = parser.parse_args()
    results = common.Results(flags.results / "selection")
    for prefix in flags.only:
        for name, arguments, planting in plan():
            if name.startswith(prefix):
                results.measure(name, run, flags.data, *arguments, **planting)
    print_tables(results, [name for name, *_ in plan()])
