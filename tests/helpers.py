"""Tiny models, and a toy language that one of them can learn in seconds."""

import json
import random
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig

from srt import SRTConfig, SRTTrainer
from srt.cli import main
from srt.scoring.scores import REVERSE_REQUEST

ROOT = Path(__file__).parent.parent
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the public data sets aren't beside the checkout")

PROMPT = "### Instruction:\n{}\n\n### Response:\n"
CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content or '' }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ANIMALS = [
    "ant",
    "bat",
    "cow",
    "dog",
    "eel",
    "fox",
    "gnu",
    "hen",
    "owl",
    "pig",
    "ram",
    "yak",
    "elk",
    "bee",
    "cat",
    "emu",
]
COLOURS = ["red", "blue", "green", "grey", "pink", "gold", "brown", "white", "black", "teal", "tan", "lime"]
PLACES = ["barn", "cave", "field", "pond", "hill", "wood", "marsh", "town", "farm", "lake", "park", "shed"]


def toy_row(rng):
    animal, colour, place = rng.choice(ANIMALS), rng.choice(COLOURS), rng.choice(PLACES)
    ending = rng.choice(["", " It is happy.", " It sleeps all day, and eats at night."])
    return {
        "instruction": f"{animal} {colour} {place}: say more",
        "output": f"A {colour} {animal} lives in the {place}.{ending}",
    }


def toy_rows(count, seed=0, spoiled=0.0):
    """A spoiled row has another row's answer, and its own under `truth`."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        row = toy_row(rng)
        other = toy_row(rng)
        while set(other["instruction"].split()[:3]) & set(row["instruction"].split()):
            other = toy_row(rng)
        is_spoiled = rng.random() < spoiled
        extra = {"output": other["output"]} if is_spoiled else {}
        rows.append(row | extra | ({"truth": row["output"], "spoiled": is_spoiled} if spoiled else {}))
    return rows


def completions(rows):
    return Dataset.from_list([{"prompt": PROMPT.format(r["instruction"]), "completion": r["output"]} for r in rows])


def turns(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def chats(rows):
    return Dataset.from_list([{"messages": turns(row["instruction"], row["output"])} for row in rows])


@cache
def _vocabulary():
    trained = ByteLevelBPETokenizer()
    texts = [PROMPT.format(row["instruction"]) + row["output"] + REVERSE_REQUEST for row in toy_rows(300)]
    trained.train_from_iterator(
        texts, 512, special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"], show_progress=False
    )
    return trained.to_str()


def tokenizer(bos=True, chat_template=None):
    backend = Tokenizer.from_str(_vocabulary())
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>" if bos else None, eos_token="</s>", chat_template=chat_template
    )


def tiny(kind="llama", **changes):
    torch.manual_seed(0)
    shape = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"max_position_embeddings": 512, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    if kind != "gpt2":
        shape |= {"intermediate_size": 128, "num_key_value_heads": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | changes))


def train_toy_student():
    """It knows which answers fit which instructions, in both directions."""
    model, words, rng = tiny(initializer_range=0.1), tokenizer(), random.Random(1)
    words.pad_token = words.eos_token
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=400)
    for _ in range(400):
        texts = []
        for row in (toy_row(rng) for _ in range(10)):
            asked, answer = (row[side] if rng.random() > 0.15 else "" for side in ("instruction", "output"))
            texts += [PROMPT.format(asked) + row["output"] + "</s>", answer + REVERSE_REQUEST + row["instruction"]]
        batch = words([*texts, row["instruction"]], padding=True, return_tensors="pt")
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return model


def saved(model, folder, words=None):
    model.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return str(folder)


def quantized(folder, bits=4):
    settings = BitsAndBytesConfig(load_in_4bit=bits == 4, load_in_8bit=bits == 8, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu")


def lora(dropout=0.0):
    return LoraConfig(r=4, lora_dropout=dropout, target_modules="all-linear", task_type="CAUSAL_LM")


def settings(activation_checkpointing=False, **changes):
    """Plain gradient descent, since Adam turns rounding in a tiny gradient into a whole step."""
    is_renamed = "activation_checkpointing" in SFTConfig.__dataclass_fields__  # in transformers 5.23
    checkpointing = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
    return {
        "output_dir": tempfile.mkdtemp(),
        "per_device_train_batch_size": 4,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.05,
        "max_length": 128,
        "use_cpu": True,
        "bf16": False,
        checkpointing: activation_checkpointing,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | changes


def sft_config(**changes):
    return SFTConfig(**settings(**changes))


def curated(data, model=None, words=None, **changes):
    """An SRTTrainer. Keywords go to the config where it has such a field."""
    known = {*SRTConfig.__dataclass_fields__, "activation_checkpointing"}
    config = {name: changes.pop(name) for name in list(changes) if name in known}
    args = SRTConfig(**settings(**config))
    return SRTTrainer(model or tiny(), args, train_dataset=data, processing_class=words or tokenizer(), **changes)


def trained(*arguments, **keywords):
    trainer = curated(*arguments, **keywords)
    trainer.train()
    return trainer


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def log(trainer, name="decisions"):
    return read_lines(Path(trainer.args.output_dir, "curation", f"{name}.jsonl"))


def kept(trainer):
    return [decision for decision in log(trainer) if decision["decision"] == "kept"]


def weights(model):
    return torch.cat([each.detach().flatten().float().cpu() for each in model.parameters() if each.requires_grad])


def assert_same_weights(first, second, tolerance=1e-5):
    torch.testing.assert_close(weights(first.model), weights(second.model), atol=tolerance, rtol=0)


class Patient(TrainerCallback):
    """Lets a quick teacher answer between steps, so that a test doesn't depend on timing."""

    def on_step_end(self, *_, **__):
        time.sleep(0.05)


def command(*arguments):
    main([str(argument) for argument in arguments])


def run_python(*arguments, processes=1, check=True, **options):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"] * (processes > 1)
    result = subprocess.run(
        [sys.executable, *launcher, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert not check or result.returncode == 0, result.stderr[-9000:]
    return result
