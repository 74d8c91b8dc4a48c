"""The trainer in place of SFTTrainer, with a function as the teacher.

python examples/with_trainer.py HuggingFaceTB/SmolLM2-135M recipes/demo_data.jsonl
"""

import sys

import torch
from peft import LoraConfig

from srt import Request, Rewrite, SRTConfig, SRTTrainer

GLOSSARY = {"What is a noun?": "A noun is a word that names a person, place or thing."}


def teacher(request: Request) -> Rewrite | None:
    answer = GLOSSARY.get(request.instruction)
    return Rewrite(answer) if answer else None


model, data = sys.argv[1:]
trainer = SRTTrainer(
    model,
    SRTConfig("runs/with_trainer", keep_ratio=0.5, num_train_epochs=1, use_cpu=not torch.cuda.is_available()),
    train_dataset=data,
    peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    teacher=teacher,
)
trainer.train()
trainer.save_model()
