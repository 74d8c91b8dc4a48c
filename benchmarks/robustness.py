"""Kills, growth and overheads, with a tiny model so that curation's own costs show.

python benchmarks/robustness.py DATA [--only NAME ...]
"""

import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
import tracemalloc
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import mean, median

import common
import pools
import torch
from contestants import Stopwatch, sft_config
from datasets import Dataset
from transformers import AutoModelForCausalLM, LlamaConfig, TrainerCallback, set_seed

from srt import SRTTrainer
from srt.reporting.report import write_report
from srt.training.monitor import Monitor

SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def tiny_trainer(rows, curation_mode="filter", **changes):
    set_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=49152, **SHAPE))
    config = sft_config(**{"per_device_train_batch_size": 2, "max_length": 128} | changes)
    options = {"keep_ratio": 0.5, "curation_mode": curation_mode}
    return SRTTrainer(model, config, train_dataset=rows, processing_class=common.tokenizer(), **options)


def short_rows(data):
    return [row for row in pools.source_rows(data, "alpaca") if len(pools.prompt_of(row) + row["output"]) < 120]


def _attempt(rows, folder, started):
    class Started(TrainerCallback):
        def on_step_end(self, *_, **__):
            started.set()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer = tiny_trainer(rows, output_dir=str(folder), num_train_epochs=3, **saving)
    trainer.add_callback(Started())
    trainer.train(resume_from_checkpoint=(folder / "curation").exists())
    torch.save(trainer.model.state_dict(), folder / "weights.pt")


def kills(data):
    """One run, killed 20 times and interrupted once, against an unbroken one. It saves at every step."""
    rows, rng, context = short_rows(data)[:200], random.Random(0), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["srt.trainer"])
    unbroken, broken = (Path(tempfile.mkdtemp()) for _ in range(2))
    result = {"kills": 0, "left an unfinished checkpoint": 0}
    for folder, stop in [(unbroken, None), *[(broken, signal.SIGKILL)] * 20, (broken, signal.SIGINT), (broken, None)]:
        started = context.Event()
        process = context.Process(target=_attempt, args=(rows, folder, started))
        process.start()
        if stop:
            assert started.wait(120), "a resume failed"
            time.sleep(rng.uniform(0, 0.25))
            os.kill(process.pid, stop)
        stopped = time.monotonic()
        process.join()
        if stop == signal.SIGINT:
            result["seconds to exit on Ctrl-C"] = time.monotonic() - stopped
        result["kills"] += process.exitcode == -signal.SIGKILL
        result["left an unfinished checkpoint"] += any(
            not (each / "trainer_state.json").exists() for each in folder.glob("checkpoint-*")
        )
    first, second = (torch.load(folder / "weights.pt") for folder in (unbroken, broken))
    logs = {(folder / "curation" / "decisions.jsonl").read_text() for folder in (unbroken, broken)}
    return result | {"same weights": all(first[name].equal(second[name]) for name in first), "same log": len(logs) == 1}


def growth(data, sizes=(5000, 50_000)):
    """A step's milliseconds beside `off`'s, and the peak that Python and NumPy allocate in `train()`."""
    result, rows = {}, Dataset.from_list(short_rows(data))
    for mode, size, steps in (("off", sizes[0], 200), ("filter", sizes[0], 300), ("filter", sizes[1], 200)):
        pool = rows.select(list(islice(cycle(range(len(rows))), size))).flatten_indices()
        trainer = tiny_trainer(pool, max_steps=steps, curation_mode=mode)
        trainer.add_callback(watch := Stopwatch())
        trainer.train()
        times = [1000 * seconds for seconds in watch.steps]
        trainer.args.max_steps = 3
        tracemalloc.start()
        trainer.train()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        result[f"{mode}, {size} rows"] = {
            "ms, steps 100-200": mean(times[99:199]),
            "ms, last 100": mean(times[-100:]),
            "peak bytes": peak,
        }
    small, large = (result[f"filter, {size} rows"]["peak bytes"] for size in sizes)
    return result | {"bytes per added row": (large - small) / (sizes[1] - sizes[0])}


def logging(data):
    """Milliseconds that each step spends on curation's numbers, with W&B offline and a log line at every step."""
    os.environ |= {"WANDB_MODE": "offline", "WANDB_DIR": tempfile.mkdtemp()}
    spent = []

    def timed(method):
        def wrapper(*arguments, **keywords):
            started = time.thread_time()
            method(*arguments, **keywords)
            spent.append(time.thread_time() - started)

        return wrapper

    Monitor.add, Monitor.log = timed(Monitor.add), timed(Monitor.log)
    tiny_trainer(
        short_rows(data), max_steps=40, per_device_train_batch_size=8, logging_steps=1, report_to="wandb"
    ).train()
    return {
        "ms per step": 1000 * median(first + second for first, second in pairwise(spent)),
        "ms for the tables": 1000 * spent[-1],
    }


def report(data):
    """The page for a million decisions, made by repeating a real run's logs."""
    trainer = tiny_trainer(pools.source_rows(data, "alpaca")[:64], per_device_train_batch_size=16)
    trainer.train()
    for name in ("decisions", "rows", "steps"):
        records = common.log(trainer, name)
        with Path(trainer.args.output_dir, "curation", f"{name}.jsonl").open("w") as file:
            for copy in range(1_000_000 // 64):
                for each in records:
                    moved = {key: each[key] + copy * by for key, by in (("index", 64), ("step", 2)) if key in each}
                    file.write(json.dumps(each | moved) + "\n")
    started = time.process_time()
    page = write_report(Path(trainer.args.output_dir))
    return {"seconds": time.process_time() - started, "megabytes": page.stat().st_size / 1e6}


if __name__ == "__main__":
    measures = {each.__name__: each for each in (kills, growth, report, logging)}
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="*", default=list(measures), choices=list(measures))
    flags = parser.parse_args()
    results = common.Results(flags.results / "robustness")
    for name in flags.only:
        print(name, results.measure(name, measures[name], flags.data))
