"""What the checks reject, and what the student learns, over whole online runs.

    python benchmarks/selection.py DATA [--only PREFIX ...]

The checks were tuned on other rows of each source, which `--tuning` selects. Times are processor time, so run it with
OMP_NUM_THREADS=1.
"""

import time
from collections import Counter, defaultdict
from functools import partial
from statistics import fmean

import common
import pools
import real_pools
from datasets import Dataset
from transformers import TrainerCallback

from srt import SRTConfig, SRTTrainer

SEEDS = (0, 1, 2)
CLEAN_POOLS = (
    *("alpaca", "dolly", "gsm8k", "korean", "chinese"),
    *("two_labels", "chatml", "one_word", "long_context", "system_prompt"),
)
TASK_SETTINGS = {"per_device_train_batch_size": 16, "learning_rate": 1e-3}
OFF = {"curation_mode": "off"}
THIRDS, QUARTERS = {"shares": (1 / 3, 2 / 3, 1)}, {"shares": (0.25, 0.5, 0.75, 1)}


class Pools:
    """Each seed has rows of its own, where the source has enough."""

    def __init__(self, data, is_tuning):
        self.data, self.is_tuning = data, is_tuning

    def planted(self, source, size, seed, junk=0.0, kinds=pools.JUNK):
        is_chat = source in ("chatml", "system_prompt")
        rows = pools.source_rows(self.data, "alpaca" if is_chat else source)
        if source == "alpaca":
            del rows[common.HELD_OUT]
        rows = rows if self.is_tuning else rows[len(rows) * 3 // 5 :]
        rows = rows[min(seed * size, max(0, len(rows) - size)) :][:size]
        foreign = pools.source_rows(self.data, "alpaca" if source in ("chinese", "korean") else "chinese")
        rows = pools.plant(rows, junk, kinds, foreign, seed)
        system = pools.SYSTEM_PROMPT if source == "system_prompt" else None
        return [pools.as_messages(row, system) for row in rows] if is_chat else rows

    def junk_first(self, seed):
        rows = sorted(self.planted("alpaca", 240, seed, 0.4), key=lambda row: row["kind"] == "clean")
        return Dataset.from_list(rows).to_iterable_dataset()

    def chats(self, seed):
        return real_pools.chats(self.data, 500 * seed if self.is_tuning else 3250 + 150 * seed, 300, 0.05, seed)

    def minorities(self, seed):
        start = 24 * seed + (0 if self.is_tuning else 128)
        tasks = [row for task in real_pools.MINORITIES for row in real_pools.minority(self.data, task, start, 24)]
        return self.planted("alpaca", 144, seed) + tasks

    def tasks(self, seed, wrong=0.0):
        return real_pools.mislabel(
            real_pools.tasks(self.data, *((200, 300) if self.is_tuning else (0, 100))), wrong, seed
        )

    def only_right(self, seed):
        return [row for row in self.tasks(seed, 0.3) if row["kind"] == "clean"]


class Curve(TrainerCallback):
    """Measures the student after these shares of the run. The time that this takes isn't counted."""

    def __init__(self, measure, shares):
        self.measure, self.shares, self.points, self.started = measure, shares, [], time.process_time()

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step in [round(share * state.max_steps) for share in self.shares]:
            seconds = time.process_time() - self.started
            self.points.append({"seconds": seconds} | self.measure(model))
            self.started = time.process_time() - seconds


def run(data, make_rows, seed, model=common.STUDENT, measure=None, policy=None, shares=(1,), **options):
    rows, tokenizer, student = make_rows(), common.tokenizer(model), common.student(model)
    curve = Curve(lambda trained: measure(trained, data, tokenizer) if measure else {}, shares)
    config = SRTConfig(**common.settings(seed=seed, **options))
    trainer = SRTTrainer(
        student, config, train_dataset=rows, processing_class=tokenizer, peft_config=common.lora(), policy=policy
    )
    trainer.add_callback(curve)
    trainer.train()
    rows = list(rows)
    kinds, categories = defaultdict(Counter), defaultdict(Counter)
    for decision in common.log(trainer):
        row = rows[decision["index"]]
        outcome = decision["cause"] if decision["reason"] == "misaligned" else decision["reason"]
        kinds[row["kind"]][outcome] += 1
        if row["kind"] == "clean":
            categories[row.get("category", "")][outcome] += 1
    return curve.points[-1] | {
        "curve": curve.points,
        "kinds": kinds,
        "categories": categories,
        "folder": config.output_dir,
    }


def plan(pool):
    """Each run's name, rows, seed and settings."""
    on_tasks = TASK_SETTINGS | {"measure": common.exact_match}
    on_alpaca = {"measure": common.held_out_loss}
    instruct = {"model": common.STUDENT + "-Instruct"}
    for seed in SEEDS:
        yield "chat", partial(pool.chats, seed), seed, instruct
        yield "tasks-noisy", partial(pool.tasks, seed, 0.3), seed, on_tasks | QUARTERS
        yield "tasks-noisy-off", partial(pool.tasks, seed, 0.3), seed, on_tasks | OFF
        yield "tasks-only-right", partial(pool.only_right, seed), seed, on_tasks | OFF
        yield "tasks-clean", partial(pool.tasks, seed), seed, TASK_SETTINGS
        yield "junk-30", partial(pool.planted, "alpaca", 240, seed, 0.3), seed, on_alpaca | THIRDS
        yield "junk-30-off", partial(pool.planted, "alpaca", 240, seed, 0.3), seed, on_alpaca | OFF
        yield "junk-hard", partial(pool.planted, "alpaca", 240, seed, 0.15, pools.HARD_JUNK), seed, {}
        yield "junk-first", partial(pool.junk_first, seed), seed, {"max_steps": 30}
        yield "minorities", partial(pool.minorities, seed), seed, {}
        for source in CLEAN_POOLS:
            size = 64 if source in ("gsm8k", "chinese", "long_context", "system_prompt") else 128
            yield (
                f"clean-{source}",
                partial(pool.planted, source, size, seed),
                seed,
                instruct if source == "chatml" else {},
            )
        quarter = on_alpaca | {"keep_ratio": 0.25}
        yield "quarter-alpaca", partial(pool.planted, "alpaca", 640, seed), seed, quarter
    for seed in range(6):
        yield "junk-70", partial(pool.planted, "alpaca", 240, seed, 0.7), seed, {}
    for seed in range(5):
        yield "quarter-tasks", partial(pool.tasks, seed), seed, on_tasks | {"keep_ratio": 0.25}
        yield "quarter-tasks-off", partial(pool.tasks, seed), seed, on_tasks | {"keep_ratio": 0.25} | OFF


def report(name, runs):
    """Counts are pooled over the seeds. Other measures are a mean, with each seed's value."""
    print(f"\n{name}, {len(runs)} seeds")
    for measure in ("seconds", "exact_match", "loss_tokens", "loss_rows"):
        if values := [each[measure] for each in runs if measure in each]:
            print(f"  {measure}: {fmean(values):.3f}", [round(value, 3) for value in values])
            if len(runs[0]["curve"]) > 1:
                points = zip(*(each["curve"] for each in runs), strict=True)
                print("    on the way:", [round(fmean(each[measure] for each in point), 3) for point in points])
    for grouping in ("kinds", "categories"):
        totals = defaultdict(Counter)
        for each in runs:
            for group, outcomes in each[grouping].items():
                totals[group].update(outcomes)
        for group, outcomes in totals.items() if grouping == "kinds" or len(totals) > 1 else ():
            rejected = {cause: count for cause, count in outcomes.items() if cause not in ("selected", "outranked")}
            count = sum(rejected.values())
            print(
                f"  {group or 'other'}: {count}/{outcomes.total()} rejected ({count / outcomes.total():.1%})", rejected
            )
        if grouping == "kinds" and len(totals) > 1:
            trained = sum(each["selected"] for each in totals.values())
            print(f"  faulty, of the rows trained on: {1 - totals['clean']['selected'] / trained:.1%}")


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="Take the runs whose names start with these, in turn.")
    parser.add_argument("--tuning", action="store_true", help="Use the rows that the checks were tuned on.")
    flags = parser.parse_args()
    results = common.Results(flags.results / ("tuning" if flags.tuning else "selection"))
    measured = defaultdict(list)
    for prefix in flags.only:
        for name, rows, seed, settings in plan(Pools(flags.data, flags.tuning)):
            if f"{name}.{seed}".startswith(prefix):
                measured[name].append(results.measure(f"{name}.{seed}", run, flags.data, rows, seed, **settings))
    for name, runs in measured.items():
        report(name, runs)
