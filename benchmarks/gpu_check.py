"""Is srt right and fast on this GPU? It needs no network: the student is 7B-shaped, random and in NF4.

python benchmarks/gpu_check.py [--tiny]

It exits with an error if a check fails. Memory and times are printed beside their targets, and never fail it.
A random student can't tell junk from good rows, so this says nothing about which rows are chosen.
"""

import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

import argparse
import gc
import json
import random
import runpy
import shutil
import string
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import common
import contestants
import numpy as np
import pools
import torch
from peft import get_peft_model, load_peft_weights
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen2ForCausalLM,
    TrainerCallback,
    set_seed,
)

import srt
from srt.data.template import plain_template
from srt.scoring.scores import REVERSE_REQUEST
from srt.scoring.student import Student

RECIPE = Path(__file__).parent.parent / "recipes" / "alpaca_7b.py"
LOSSES = ("loss_response", "loss_response_alone", "loss_instruction", "loss_instruction_alone")
LAST_START = 6 * 60  # seconds, after which no more timings begin


class Size(NamedTuple):
    shape: dict[str, int]
    max_length: int
    rows: dict[str, int]  # of each kind, in a timed run
    accumulation: int


def shape(*sizes):
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip((*names, "num_key_value_heads"), sizes, strict=True))


FULL = Size(shape(152064, 3584, 18944, 28, 28, 4), 2048, {"short": 192, "long": 64, "multi-turn": 48}, 4)  # Qwen2.5-7B
TINY = Size(shape(1024, 64, 128, 2, 4, 2), 128, {"short": 16, "long": 16, "multi-turn": 8}, 1)


class Bench:
    """Made-up text, and a folder with a random student that reads it at one token a word."""

    def __init__(self, size: Size, folder: Path):
        self.size, self.folder, self.student = size, folder, str(folder / "student")
        self.rng = random.Random(0)
        self.words = ["".join(self.rng.choices(string.ascii_lowercase, k=4)) for _ in range(200)]
        self._save_tokenizer()
        self._save_model()

    def text(self, words):
        return " ".join(self.rng.choices(self.words, k=max(2, round(words)))) + "."

    def rows(self, kind, count):
        """Short rows are about as long as Alpaca's, and long ones as the longest of WizardLM's."""
        scale = self.size.max_length / FULL.max_length

        def row(asked, answer):
            return pools.row(*(self.text(scale * self.rng.uniform(*bounds)) for bounds in (asked, answer)))

        def chat():
            turns = [pools.as_messages(row((10, 60), (50, 300)))["messages"] for _ in range(3)]
            return {"messages": [turn for pair in turns for turn in pair]}

        makers = {
            "short": lambda: row((8, 35), (5, 120)),
            "long": lambda: row((30, 200), (400, 800)),
            "full": lambda: row((100, 200), (2048, 2048)),
            "multi-turn": chat,
        }
        return [makers[kind]() for _ in range(count)]

    def settings(self, **changes):
        """As the recipe has them, but for fewer rows a step."""
        batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": self.size.accumulation}
        output = {"output_dir": tempfile.mkdtemp(dir=self.folder), "max_length": self.size.max_length}
        return batch | output | {"activation_checkpointing": True} | changes

    def _save_tokenizer(self):
        trained = ByteLevelBPETokenizer()
        texts = [common.PROMPT + REVERSE_REQUEST + " " + " ".join(self.words)] * 2
        trained.train_from_iterator(texts, 1024, special_tokens=["<|endoftext|>"], show_progress=False)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained, eos_token="<|endoftext|>")
        tokenizer.chat_template = plain_template(tokenizer)
        tokenizer.save_pretrained(self.student)

    def _save_model(self):
        """Only the quantized weights go to disk, so that each contestant loads its own in seconds."""
        set_seed(0)
        config = Qwen2Config(**self.size.shape, eos_token_id=0)
        with torch.device(common.DEVICE):
            weights = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cpu().state_dict()
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
        loading = {"quantization_config": nf4, "dtype": torch.bfloat16, "device_map": common.DEVICE}
        Qwen2ForCausalLM.from_pretrained(None, config=config, state_dict=weights, **loading).save_pretrained(
            self.student
        )


class Line(NamedTuple):
    measure: str
    result: str
    target: str = ""
    verdict: str = ""


def check(measure, value, least=-np.inf, most=np.inf, otherwise="FAILED"):
    target = f"at least {least}" if np.isfinite(least) else f"at most {most}"
    return Line(measure, f"{value:.4g}", target, "ok" if least <= value <= most else otherwise)


aim = partial(check, otherwise="missed")


def adapter():
    """One that changes the model from the start, so that both of its matrices matter."""
    config = common.lora()
    config.init_lora_weights = False
    return config


def flattened(tensors):
    return torch.cat([each.detach().flatten().double() for each in tensors])


def cosine(first, second):
    return torch.cosine_similarity(first, second, dim=0, eps=1e-30).item()


def free_memory():
    gc.collect()
    if common.DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def scores(bench):
    model = get_peft_model(common.student(bench.student), adapter()).eval()
    tokenizer, rows = common.tokenizer(bench.student), bench.rows("short", 8) + bench.rows("long", 3)
    yield check("Scoring takes the packed path", Student(model).packs, least=1)
    ours = [[row[name] for name in LOSSES] for row in srt.score(model, rows, tokenizer)]
    plain = [contestants.four_losses(model, tokenizer, row) for row in rows]
    yield check("Scores: mean error in nats", np.abs(np.array(ours, dtype=float) - plain).mean(), most=0.03)


def gradients(bench, our_pass):
    """One curated step that moves no weight, against the kept rows taken one at a time."""

    def gradient():
        return flattened(each.grad for each in trainer.model.parameters() if each.requires_grad)

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            recorded.append(gradient())

    settings = bench.settings(max_steps=1, gradient_accumulation_steps=2, learning_rate=0.0, max_grad_norm=0)
    recorded, trainer = (
        [],
        srt.SRTTrainer(
            common.student(bench.student),
            contestants.sft_config(**settings),
            train_dataset=common.completions(bench.rows("short", 12) + bench.rows("long", 4)),
            processing_class=common.tokenizer(bench.student),
            peft_config=adapter(),
            callbacks=[Recorder()],
            keep_ratio=0.5,
        ),
    )
    with contestants.forcing_pass(our_pass):
        trainer.train()

    kept = [trainer.train_dataset[each["index"]] for each in common.log(trainer) if each["decision"] == "kept"]
    tokens = sum(label >= 0 for row in kept for label in row["labels"])
    trainer.model.zero_grad()
    for row in kept:
        inputs = {name: torch.tensor([row[name]], device=common.DEVICE) for name in ("input_ids", "labels")}
        trainer.model(**inputs, num_items_in_batch=tokens, use_cache=False).loss.backward()
    (actual,), expected, name = recorded, gradient(), "our" if our_pass else "TRL's"
    yield check(f"Gradient by {name} pass: cosine", cosine(actual, expected), least=0.98)
    yield check(f"Gradient by {name} pass: error in norm", abs(actual.norm() / expected.norm() - 1).item(), most=0.03)


def recipe(bench):
    """Three steps on rows of the greatest length, and the last of them again from a checkpoint."""
    data, output = bench.folder / "rows.json", bench.folder / "recipe"
    data.write_text(json.dumps(bench.rows("full", 48)))
    flags = f"--model_name_or_path {bench.student} --dataset_name {data} --output_dir {output} --report_to none"
    flags += f" --max_length {bench.size.max_length} --max_steps 3 --save_steps 2 --gradient_accumulation_steps 2"

    def update_in(folder):
        return flattened(weight for name, weight in load_peft_weights(folder, "cpu").items() if "lora_B" in name)

    def run(*more):
        free_memory()
        with patch.object(sys, "argv", [str(RECIPE), *flags.split(), "--bf16", "true", *more]):
            runpy.run_path(str(RECIPE), run_name="__main__")
        lines = (output / "curation" / "decisions.jsonl").read_text().splitlines()
        last_step = update_in(str(output)) - update_in(str(output / "checkpoint-2"))
        return [(each["index"], each["reason"]) for each in map(json.loads, lines)], last_step

    decisions, last_step = run()
    yield aim("The recipe's peak memory in GB", contestants.peak_megabytes() * 2**20 / 1e9, most=20)
    shutil.rmtree(output / "checkpoint-3")
    resumed_decisions, resumed_step = run("--resume_from_checkpoint", "true")
    yield check("Resume: the same decisions", resumed_decisions == decisions, least=1)
    yield check("Resume: cosine of the last step", cosine(resumed_step, last_step), least=0.98)


def scoring_time(bench, kind):
    rows, seconds = bench.rows(kind, bench.size.rows[kind] // 3), []
    for scorer in (contestants.our_scores, contestants.four_pass_scores):
        free_memory()
        seconds.append(scorer(rows, bench.student)["seconds"])
    yield aim(f"{kind}: speed of exact scores, over four passes", seconds[1] / seconds[0], least=8)


def training_time(bench, kind, most_at_defaults, least_at_half=None):
    """An epoch at the pace of its steps after the first: in so short a run, starting up would outweigh the rest."""
    rows = bench.rows(kind, bench.size.rows[kind])

    def seconds(door="trainer", our_pass=False, **changes):
        free_memory()
        result = contestants.training(rows, bench.student, door, our_pass=our_pass, **bench.settings(**changes))
        return result["steady_seconds"]

    off = seconds(curation_mode="off")
    yield Line(f"{kind}: seconds for `off`", f"{off:.3g}")
    yield aim(f"{kind}: time at the defaults, over `off`", seconds() / off, most=most_at_defaults)
    if least_at_half:
        half = seconds(keep_ratio=0.5, drop_duplicates=True)
        yield aim(f"{kind}: speed of the recipe at 0.5, over `off`", off / half, least=least_at_half)
        tuned = seconds("sft", gradient_accumulation_steps=1, **contestants.TUNED)
        yield Line(f"{kind}: speed of the recipe at 0.5, over tuned `SFTTrainer`", f"{tuned / half:.3g}")
        ours = seconds(curation_mode="off", our_pass=True)
        yield Line(f"{kind}: speed of our pass, over TRL's", f"{off / ours:.3g}")


CHECKS = {
    "The recipe": recipe,  # first, so that nothing left over counts towards its memory
    "Scores": scores,
    "Gradient by TRL's pass": partial(gradients, our_pass=False),
    "Gradient by our pass": partial(gradients, our_pass=True),
}
TIMINGS = {
    "short: scoring": partial(scoring_time, kind="short"),
    "long: scoring": partial(scoring_time, kind="long"),
    "short: training": partial(training_time, kind="short", most_at_defaults=1.15, least_at_half=1.5),
    "long: training": partial(training_time, kind="long", most_at_defaults=1.08, least_at_half=1.7),
    "multi-turn: training": partial(training_time, kind="multi-turn", most_at_defaults=1.08),
}


def run_all(bench, started):
    """One part's crash doesn't cost the others their results."""
    for name, part in (CHECKS | TIMINGS).items():
        if name in TIMINGS and time.monotonic() - started > LAST_START:
            yield Line(name, "out of time", verdict="skipped")
            continue
        free_memory()
        try:
            yield from part(bench)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            yield Line(name, type(error).__name__, verdict="FAILED")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="A size for a CPU. Its times and memory mean nothing.")
    is_tiny, started = parser.parse_args().tiny, time.monotonic()
    if not (is_tiny or (common.DEVICE == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False))):
        sys.exit("This needs a CUDA GPU with bf16. To try the script on a CPU, pass --tiny.")
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        lines = list(run_all(Bench(TINY if is_tiny else FULL, Path(folder)), started))
    device = torch.cuda.get_device_name() if common.DEVICE == "cuda" else "CPU"
    common.table([f"{device}, {time.monotonic() - started:.0f} seconds", "Result", "Target", ""], lines)
    sys.exit(any(line.verdict == "FAILED" for line in lines))


if __name__ == "__main__":
    main()
