"""What the benchmarks share: the student, its training settings, and a results file that is saved as it grows."""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean

import pools
import real_pools
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from srt.devices import cpu_has_bf16
from srt.kernels.head import TrainingHead
from srt.kernels.tree import Query, TokenTree
from srt.models import evaluating
from srt.scoring.student import Student

STUDENT = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "### Instruction:\n{}\n\n### Response:\n"
HELD_OUT = slice(4000, 4200)  # of the Alpaca rows
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" or cpu_has_bf16() else torch.float32


def parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="The folder of public data sets.")
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks"), help="Where results are kept.")
    return parser


def student(name=STUDENT, four_bit=False):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=DTYPE)
    settings = {"quantization_config": quantization} if four_bit else {}
    return AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE, device_map=DEVICE, **settings)


def tokenizer(name=STUDENT):
    return AutoTokenizer.from_pretrained(name)


def lora():
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def settings(**changes):
    return {
        "output_dir": tempfile.mkdtemp(prefix="srt-benchmark-"),
        "per_device_train_batch_size": 8,
        "learning_rate": 5e-4,
        "num_train_epochs": 1,
        "max_length": 512,
        "activation_checkpointing": False,
        "bf16": DTYPE is torch.bfloat16,
        "use_cpu": DEVICE == "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "logging_steps": 1000,
    } | changes


def completions(rows) -> Dataset:
    """The rows as SFTTrainer takes them, in the template that we use."""
    return Dataset.from_list(
        [{"prompt": PROMPT.format(pools.prompt_of(row)), "completion": row["output"]} for row in rows]
    )


def log(trainer, name="decisions") -> list[dict]:
    lines = Path(trainer.args.output_dir, "curation", f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def _query(row, answer, tokenizer) -> Query:
    return Query.of(*(tuple(tokenizer(text)["input_ids"]) for text in (PROMPT.format(pools.prompt_of(row)), answer)))


def loss_on(rows, model, tokenizer, ending="") -> dict:
    """The loss of the answers, as a mean over tokens and over rows."""
    losses = Student(model).losses([_query(row, row["output"] + ending, tokenizer) for row in rows]).values()
    over_tokens = sum(float(each.sum()) for each in losses) / sum(map(len, losses))
    return {"loss_tokens": over_tokens, "loss_rows": fmean(float(each.mean()) for each in losses)}


def held_out_loss(model, data, tokenizer) -> dict:
    """On clean Alpaca rows that no pool draws from."""
    return loss_on(pools.source_rows(data, "alpaca")[HELD_OUT], model, tokenizer)


def exact_match(model, data, tokenizer) -> dict:
    """On 40 rows of each task that no pool draws from. Greedy decoding takes each likeliest token."""
    rows, hits = real_pools.tasks(data, 340, 380), set()
    queries = {
        _query(row, answer + tokenizer.eos_token, tokenizer): place
        for place, row in enumerate(rows)
        for answer in row["accepted"]
    }
    reader, asked = Student(model), list(queries)
    with torch.no_grad(), evaluating(model), reader.packing():
        for start in range(0, len(asked), 64):
            tree = TokenTree.build(asked[start : start + 64], reader.device)
            is_likeliest = reader.predict(tree, TrainingHead.apply)[2].cpu().numpy()
            answers = zip(asked[start : start + 64], tree.answers, strict=True)
            hits |= {queries[query] for query, tokens in answers if is_likeliest[tokens].all()}
    by_task = Counter(rows[place]["category"] for place in hits)
    return {"exact_match": len(hits) / len(rows), "hits_by_task": by_task}


class Results:
    """A file for each measurement. One that is already there isn't taken again."""

    def __init__(self, folder: Path):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def get(self, name):
        path = self.folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def measure(self, name, function, *args, **kwargs):
        if self.get(name) is None:
            (self.folder / f"{name}.json").write_text(json.dumps(function(*args, **kwargs)))
            print("measured", name, flush=True)
        return self.get(name)


def table(header, rows):
    for line in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, line)) + " |")
    print()
