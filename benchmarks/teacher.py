"""What a teacher's replies buy. Each teacher replays public data, so no model is called.

python benchmarks/teacher.py DATA [--only NAME ...] [--seeds 0 1 2]
"""

import json
import random
import tempfile
import time
from collections import Counter
from functools import cache
from pathlib import Path
from statistics import fmean

import common
import pools
import real_pools
from datasets import Dataset
from transformers import set_seed

from srt import Rewrite, SRTConfig, SRTTrainer
from srt.curation.recycle import recycle
from srt.options import ColumnOptions, TeacherOptions
from srt.reflection.teacher import Teacher
from srt.scoring.dataset import load_scorer

BATCH, HELD_OUT = 8, 64
MOST_TOKENS = 200  # in a row and in its rewrite, so that a CPU can do the work
LEAST_TOKENS = 20  # in a new answer. A few of one word would decide the mean over rows
TUNING_SEEDS, TUNING_ROWS = range(100, 200), 192  # these draw from rows that no other seed does

tokenizer = cache(common.tokenizer)


def is_short(row) -> bool:
    text = common.PROMPT.format(pools.prompt_of(row)) + row["output"]
    return bool(row["output"].strip()) and len(tokenizer()(text)["input_ids"]) < MOST_TOKENS


def rewritten(row) -> dict:
    return pools.row(row["new_instruction"], row["new_output"])


def draw(pairs, count, seed):
    """A pool of rows that each hold their rewrite, and the rewrites of other rows to hold out."""
    rows = [old | {"new_instruction": pools.prompt_of(new), "new_output": new["output"]} for old, new in pairs]
    rows = [row for row in rows if is_short(row) and is_short(rewritten(row))]
    rows = [row for row in rows if len(tokenizer()(row["new_output"])["input_ids"]) >= LEAST_TOKENS]
    random.Random(0).shuffle(rows)
    rows = rows[:TUNING_ROWS] if seed in TUNING_SEEDS else rows[TUNING_ROWS:]
    return random.Random(seed).sample(rows[HELD_OUT:], count), list(map(rewritten, rows[:HELD_OUT]))


def train(rows, seed, teacher=None, **changes) -> SRTTrainer:
    set_seed(seed)
    config = SRTConfig(**common.settings(seed=seed, **changes))
    parts = {"processing_class": tokenizer(), "peft_config": common.lora(), "teacher": teacher}
    trainer = SRTTrainer(common.student(), config, train_dataset=rows, **parts)
    trainer.train()
    return trainer


def loss_on(rows, trainer) -> dict:
    return common.loss_on(rows, trainer.model, tokenizer(), ending=tokenizer().eos_token)


def spending(trainer) -> dict:
    description = json.loads(Path(trainer.args.output_dir, "curation", "run.json").read_text())
    verdicts = Counter(f"{each['phase']} {each['verdict']}" for each in common.log(trainer, "rewrites"))
    return {name: description["teacher"][name] for name in ("calls", "accepted", "trained_on")} | {"verdicts": verdicts}


def quarter(data, seed, arm):
    """GPT-4's answers to a quarter of 128 Alpaca rows. A correction skips the r-IFD rule, so that accepts all."""
    pairs = (
        [pools.row(each["instruction"], each[answer], each["input"]) for answer in ("output", "output_gpt4")]
        for each in json.loads((data / "alpaca_gpt4_pairs.json").read_text())
    )
    rows, held_out = draw(pairs, 128, seed)
    calls = len(rows) // 4
    if arm in MIXED_IN:
        count = round(MIXED_IN[arm] * len(rows))
        return loss_on(held_out, train([*map(rewritten, rows[:count]), *rows[count:]], seed, curation_mode="off"))

    def teacher(request):
        return Rewrite(request.row["new_output"], corrects=arm.endswith("accept_all"))

    share = float(arm.split("_")[1])
    trainer = train(rows, seed, teacher, rewrite_share=share, teacher_max_calls=calls)
    return loss_on(held_out, trainer) | spending(trainer)


def revising(request):
    """CoachLM's revised instruction, if there is one, and then its revised answer. A call takes two seconds."""
    time.sleep(2)
    if request.phase == "response":
        return Rewrite(request.row["new_output"])
    instruction = request.row["new_instruction"]
    return None if instruction == request.instruction else Rewrite(request.response, instruction)


def both_phases(data, seed, arm):
    """Two calls for each of 96 rows, and 12 steps: online, or as `srt recycle` and then training."""
    sides = ("original", "rewrite")
    pairs = (
        [pools.row(*(each[side][name] for name in ("instruction", "output", "input"))) for side in sides]
        for each in real_pools.lines(data / "coachlm_revisions.jsonl")
    )
    rows, held_out = draw(pairs, 96, seed)
    budget, steps = 2 * len(rows), len(rows) // BATCH
    started, processor = time.monotonic(), time.process_time()
    if arm == "online":
        trainer = train(rows, seed, revising, rewrite_share=1.0, teacher_max_calls=budget)
        spent = spending(trainer)
    else:
        table, teacher = Dataset.from_list(rows), Teacher(TeacherOptions(teacher_max_calls=budget), revising)
        scorer = load_scorer(common.STUDENT, table, ColumnOptions(), max_length=512)
        with teacher.open(Path(tempfile.mkdtemp(), "teacher.sqlite"), "benchmark") as calls:
            kept = recycle(table, scorer, teacher, calls).rows
            spent = {"calls": calls.reading()["calls"], "accepted": len(kept)}
        trainer = train((kept * len(rows))[: len(rows)], seed, curation_mode="off", max_steps=steps)
    times = {"seconds": time.monotonic() - started, "processor_seconds": time.process_time() - processor}
    return loss_on(held_out, trainer) | spent | times


def knowing_the_key(request):
    return Rewrite(request.row["key"], corrects=True) if request.row["is_wrong"] else None


def review(rows, seed, calls, **changes) -> dict:
    """What becomes of the wrong rows and the right ones. A row is mended once its correction is trained on."""
    trainer = train(
        rows, seed, knowing_the_key, reflect_on=["misaligned", "suspect"], teacher_max_calls=calls, **changes
    )
    kept = {(each["index"], each["origin"]) for each in common.log(trainer) if each["decision"] == "kept"}
    wrong = {place for place, row in enumerate(rows) if row["is_wrong"]}
    right = set(range(len(rows))) - wrong
    return spending(trainer) | {
        "wrong": len(wrong),
        "wrong_trained_on": sum((place, "original") in kept for place in wrong),
        "mended": sum((place, "rewrite") in kept for place in wrong),
        "mended_at_random": calls * len(wrong) / len(rows),  # on average, were every correction accepted
        "right": len(right),
        "right_kept": sum((place, "original") in kept for place in right),
    }


def gsm8k(data, seed, _):
    """One model's solutions to 40 questions, 16 of them wrong, with a call for every row."""
    rows = [
        pools.row(each["instruction"], each["output"]) | {"key": each["reference"], "is_wrong": each["label"] == "bad"}
        for each in real_pools.lines(data / "gsm8k_model_solutions.jsonl")
        if each["model"] == "175b_verification" and (each["question"] < 220) == (seed in TUNING_SEEDS)
    ]
    rng, rows = random.Random(seed), [row for row in rows if len(row["instruction"] + row["output"]) < 560]
    wrong, right = ([row for row in rows if row["is_wrong"] == each] for each in (True, False))
    return review(rng.sample(wrong, 16) + rng.sample(right, 24), seed, calls=40)


def task_mix(data, seed, _):
    """A hundred rows of each of twelve tasks, 30% with another row's answer, and calls for a fifth."""
    start = 200 if seed in TUNING_SEEDS else 0
    rows = [
        row | {"key": row["accepted"][0], "is_wrong": row["kind"] == "mislabelled"}
        for row in real_pools.mislabel(real_pools.tasks(data, start, start + 100), 0.3, seed)
    ]
    return review(rows, seed, calls=len(rows) // 5, per_device_train_batch_size=16, learning_rate=1e-3)


def show(name, by_arm):
    """Each figure's mean, and its value for each seed."""
    lines = [
        [arm, figure, f"{fmean(run[figure] for run in runs):.4g}", ", ".join(f"{run[figure]:.4g}" for run in runs)]
        for arm, runs in by_arm.items()
        for figure in runs[0]
        if figure != "verdicts"
    ]
    common.table([name, "Figure", "Mean", "By seed"], lines)


MIXED_IN = {"no_teacher": 0.0, "random_quarter": 0.25, "every_row": 1.0}  # the share rewritten before training
ARMS = {
    quarter: [*MIXED_IN, "share_0.5", "share_0.5_accept_all"],
    both_phases: ["recycle", "online"],
    gsm8k: ["suspect"],
    task_mix: ["suspect"],
}

if __name__ == "__main__":
    parser = common.parser(__doc__)
    measures = {each.__name__: each for each in ARMS}
    parser.add_argument("--only", nargs="*", default=list(measures), choices=list(measures))
    parser.add_argument("--arms", nargs="*", help="In place of each measure's own, such as share_0.75.")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    flags = parser.parse_args()
    results = common.Results(flags.results / "teacher")
    for name in flags.only:
        by_arm = {arm: [] for arm in flags.arms or ARMS[measures[name]]}
        for seed in flags.seeds:  # the arms of a seed run back to back, under much the same load
            for arm, runs in by_arm.items():
                runs.append(results.measure(f"{name}-{arm}-{seed}", measures[name], flags.data, seed, arm))
        show(name, by_arm)
