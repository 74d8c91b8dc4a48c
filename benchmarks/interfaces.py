"""Processor seconds of each interface, preparation included. The model is tiny, so that srt's own costs show.

python benchmarks/interfaces.py DATA [--rows N ...] [--kinds KIND ...] [--only NAME ...]
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import count, islice
from pathlib import Path

import common
import pools
from contestants import sft_config
from datasets import Dataset
from transformers import AutoModelForCausalLM, LlamaConfig
from trl import SFTTrainer

import srt
from srt.cli import main
from srt.data.template import plain_template

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from scripted_server import ScriptedServer

SOURCES = {"short": "alpaca", "long": "wizardlm", "chinese": "chinese", "multi-turn": None}


def rows_of(data, kind):
    if kind == "multi-turn":
        rows = json.loads((data / "messages_multiturn_300.json").read_text())
        return [{"messages": row["messages"]} for row in rows if len(row["messages"]) > 3]
    return [{"messages": pools.as_messages(row)["messages"]} for row in pools.source_rows(data, SOURCES[kind])]


def without_end(rows):
    """The rows again and again, each time marked differently, or the repeats would cost nothing."""
    yield from rows
    for lap in count(2):
        for row in rows:
            yield {"messages": [turn | {"content": f"({lap}) {turn['content']}"} for turn in row["messages"]]}


def save_tiny_model(rows):
    tokenizer = common.tokenizer().train_new_from_iterator([str(rows[:300])], 1000, show_progress=False)
    tokenizer.chat_template = plain_template(tokenizer)
    tokenizer.save_pretrained("model")
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained("model")


def interfaces(rows, server):
    def train(door):
        data, args = Dataset.from_list(rows), sft_config(output_dir="run", max_steps=5)
        make = {"off": partial(srt.SRTTrainer, curation_mode="off"), "SRTTrainer": srt.SRTTrainer}.get(door, SFTTrainer)
        trainer = make("model", args, train_dataset=data)
        if door == "SRTCallback":
            trainer.add_callback(srt.SRTCallback(trainer, train_dataset=data))
        trainer.train()

    for door in ("SFTTrainer", "off", "SRTTrainer", "SRTCallback"):
        yield door, partial(train, door)
    yield "srt.score", lambda: srt.score("model", rows)
    teacher = [*server.flags, "--teacher_max_calls", str(2 * len(rows))]
    for line in (
        "score rows.json --model model --output scored.jsonl",
        "report run",
        "export run",
        "perplexity rows.json --model model",
        "generate questions.json --model model --output answers.json --max_new_tokens 4",
        "judge answers.json answers.json",
        "recycle rows.json --model model --output recycled.json",
    ):
        name = line.split()[0]
        yield name, lambda line=line, name=name: main(line.split() + teacher * (name in ("judge", "recycle")))


def seconds(function, *arguments, **keywords):
    started = sum(os.times()[:4])  # with that of child processes
    function(*arguments, **keywords)
    return round(sum(os.times()[:4]) - started, 2)


def measure(rows, only):
    os.chdir(tempfile.mkdtemp())
    save_tiny_model(rows)
    Path("rows.json").write_text(json.dumps(rows))
    Path("questions.json").write_text(
        json.dumps([{"instruction": row["messages"][0]["content"][:500]} for row in rows])
    )
    with ScriptedServer() as server:
        server.script = lambda _: "[Marks] 5 4\n[New Instruction] Say more. [End]\n[Better Answer] More. [End]"
        return {name: seconds(run) for name, run in interfaces(rows, server) if not only or name in only}


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--rows", nargs="*", type=int, default=[50, 800])
    parser.add_argument("--kinds", nargs="*", default=list(SOURCES), choices=list(SOURCES))
    parser.add_argument("--only", nargs="*")
    flags = parser.parse_args()
    results, data = common.Results(flags.results.resolve() / "interfaces"), flags.data.resolve()
    for name, arguments in (("--help", ["-m", "srt", "--help"]), ("import", ["-c", "from srt import SRTTrainer"])):
        print(name, results.measure(name, seconds, subprocess.run, [sys.executable, *arguments], capture_output=True))
    columns = {
        f"{size:,} {kind}": results.measure(
            f"{kind}-{size}", measure, list(islice(without_end(rows_of(data, kind)), size)), flags.only
        )
        for size in flags.rows
        for kind in flags.kinds
    }
    names = dict.fromkeys(name for column in columns.values() for name in column)
    common.table(["", *columns], [[name, *(each.get(name, "") for each in columns.values())] for name in names])
