"""A typical QLoRA script with a formatting function, and one line added.

python examples/with_callback.py HuggingFaceTB/SmolLM2-135M recipes/demo_data.jsonl
"""

import sys

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

from srt import SRTCallback


def format_row(row: dict) -> str:
    return f"Below is a task.\n\n### Task:\n{row['instruction']}\n\n### Answer:\n{row['output']}"


model, file = sys.argv[1:]
data = load_dataset("json", data_files=file, split="train")
trainer = SFTTrainer(
    model,
    SFTConfig("runs/with_callback", num_train_epochs=1, use_cpu=not torch.cuda.is_available()),
    train_dataset=data,
    formatting_func=format_row,
    quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16),
    peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.add_callback(SRTCallback(trainer, train_dataset=data, keep_ratio=0.5))
trainer.train()
trainer.save_model()
