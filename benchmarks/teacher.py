"""What a teacher costs a run, and what comes of its rewrites.

python benchmarks/teacher.py DATA [--only NAME ...]
"""

import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

import common
import pools
from transformers import TrainerCallback

from srt import Request, Rewrite, SRTConfig, SRTTrainer
from srt.options import TeacherOptions
from srt.reflection.teacher import Teacher

ROWS = 192


def spoiled_pairs(data):
    """The first rows were used to tune the verdict, so these are the next."""
    pairs = [row for row in json.loads((data / "alpaca_gpt4_pairs.json").read_text()) if row["output"]][ROWS : 2 * ROWS]
    rows = [pools.row(row["instruction"], row["output"], row["input"]) | {"gpt4": row["output_gpt4"]} for row in pairs]
    return pools.plant(rows, 0.3, pools.JUNK, pools.source_rows(data, "chinese"), seed=0)


def wrong_but_fluent(request):
    """The right answer's first words, and then another subject."""
    return Rewrite(" ".join(request.row["gpt4"].split()[:12]) + " which was first proved by the Romans in 1742.")


def trainer_for(rows, teacher, **changes):
    config = SRTConfig(**common.settings(**changes))
    parts = {"processing_class": common.tokenizer(), "peft_config": common.lora()}
    return SRTTrainer(common.student(), config, train_dataset=rows, teacher=teacher, **parts)


def rewrites(data, name):
    rows = spoiled_pairs(data)
    teacher = {
        "none": None,
        "replay": lambda request: Rewrite(request.row["gpt4"]),
        "unrelated": lambda request: Rewrite(rows[(request.index + 50) % ROWS]["gpt4"]),
        "echo": lambda request: Rewrite(request.instruction),
        "wrong": wrong_but_fluent,
    }[name]
    is_evaluated = name in ("none", "replay")
    # Where only verdicts are counted, training on fewer rows saves time.
    trainer = trainer_for(rows, teacher, max_length=1024, keep_ratio=1.0 if is_evaluated else 0.5)
    trainer.train()
    outcomes = [each for each in common.log(trainer, "rewrites") if rows[each["index"]]["kind"] != "clean"]
    result = {"verdicts": Counter(each["verdict"] for each in outcomes)}
    return result | (common.held_out_loss(trainer.model, data, common.tokenizer()) if is_evaluated else {})


def slow_teacher(data, _):
    """Two runs on the same rows. The teacher declines, so both train alike and each step has its twin."""

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ticks.append(time.monotonic())

    seconds = {}
    for name, teacher in (("without", None), ("with", lambda _: time.sleep(5)), ("without, again", None)):
        ticks = []
        trainer = trainer_for(spoiled_pairs(data)[:80], teacher)
        trainer.add_callback(Clock())
        trainer.train()
        seconds[name] = ticks[-1] - ticks[0]
    return seconds | {"ratio": seconds["with"] / median([seconds["without"], seconds["without, again"]])}


def small_teacher(data, _):
    """How many of a small local teacher's replies hold a rewrite."""
    options = TeacherOptions("HuggingFaceTB/SmolLM2-1.7B-Instruct", teacher_concurrency=20)
    reflection, requests = Teacher(options), []
    for place, row in enumerate(random.Random(2).sample(spoiled_pairs(data), 20)):
        messages = pools.as_messages(row)["messages"]
        phase = "instruction" if place % 3 == 0 else "response"
        requests.append(Request(pools.prompt_of(row), row["output"], messages, row, place, "misaligned", 1, 1, phase))
    with reflection.open(Path(tempfile.mkdtemp(), "replies.sqlite"), "benchmark") as calls:
        replies = list(calls.answer_all([reflection.question(request) for request in requests]))
    read = [reflection.read(reply, requests[place]) for place, reply in replies]
    return Counter(each if isinstance(each, str) else "rewrite" for each in read)


MEASURES = dict.fromkeys(("replay", "none", "unrelated", "echo", "wrong"), rewrites)
MEASURES |= {"slow": slow_teacher, "small": small_teacher}

if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="*", default=list(MEASURES), choices=list(MEASURES))
    flags = parser.parse_args()
    results = common.Results(flags.results / "teacher")
    for name in flags.only:
        print(name, results.measure(name, MEASURES[name], flags.data, name))
