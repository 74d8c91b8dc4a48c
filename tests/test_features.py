"""A test for each line of the feature table in docs/scripts.md."""

import pytest
import torch
from accelerate import ParallelismConfig
from datasets import Dataset
from helpers import (
    CHATML,
    PROMPT,
    assert_same_weights,
    chats,
    completions,
    curated,
    kept,
    log,
    lora,
    quantized,
    sft_config,
    tiny,
    tokenizer,
    toy_rows,
    trained,
    weights,
)
from peft import PromptTuningConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, EarlyStoppingCallback, set_seed
from trl import SFTTrainer

from srt import SRTCallback, SRTTrainer

ROWS = toy_rows(24)
PAIRS = completions(ROWS)


def padding_collator():
    words = tokenizer()
    words.pad_token = words.eos_token
    return DataCollatorForSeq2Seq(words)


def summed_loss(outputs, labels, num_items_in_batch=None):
    logits = outputs.logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch


def formatted(row):
    return PROMPT.format(row["instruction"]) + row["output"]


# Each gives the config's fields and the trainer's arguments.
FEATURES = {
    "full fine-tuning": lambda _: ({}, {}),
    "LoRA": lambda _: ({}, {"peft_config": lora()}),
    "a ready PeftModel": lambda _: ({}, {"model": get_peft_model(tiny(), lora())}),
    "8-bit": lambda folder: ({}, {"model": quantized(folder, 8), "peft_config": lora()}),
    "4-bit": lambda folder: ({}, {"model": quantized(folder), "peft_config": lora()}),
    "packing": lambda _: ({"packing": True}, {}),
    "wrapped packing": lambda _: ({"packing": True, "packing_strategy": "wrapped"}, {}),
    "padding_free": lambda _: ({"padding_free": True, "max_length": None}, {}),
    "full-sequence loss": lambda _: ({"completion_only_loss": False}, {}),
    "assistant_only_loss": lambda _: (
        {"assistant_only_loss": True},
        {"train_dataset": chats(ROWS), "processing_class": tokenizer(chat_template=CHATML)},
    ),
    "custom collator": lambda _: ({}, {"data_collator": padding_collator()}),
    "NEFTune": lambda _: ({"neftune_noise_alpha": 5.0}, {}),
    "activation checkpointing": lambda _: ({"activation_checkpointing": True}, {"peft_config": lora()}),
    "dft": lambda _: ({"loss_type": "dft"}, {}),
    "label smoothing": lambda _: ({"label_smoothing_factor": 0.1}, {}),
    "compute_loss_func": lambda _: ({}, {"compute_loss_func": summed_loss}),
    "length-grouped sampling": lambda _: ({"train_sampling_strategy": "group_by_length"}, {}),
    "shuffle_dataset": lambda _: ({"shuffle_dataset": True}, {}),
    "drop_last": lambda _: ({"dataloader_drop_last": True, "per_device_train_batch_size": 5}, {}),
    "evaluation": lambda _: ({"eval_strategy": "steps", "eval_steps": 2}, {"eval_dataset": PAIRS}),
    "streaming": lambda _: ({"max_steps": 8}, {"train_dataset": PAIRS.to_iterable_dataset()}),
    "streaming with packing": lambda _: (
        {"max_steps": 2, "packing": True},
        {"train_dataset": PAIRS.to_iterable_dataset()},
    ),
    "loader workers": lambda _: ({"dataloader_num_workers": 1}, {}),
    "formatting_func": lambda _: ({}, {"train_dataset": Dataset.from_list(ROWS), "formatting_func": formatted}),
}


def build(make, feature, folder, config=None, **options):
    set_seed(0)
    fields, arguments = FEATURES[feature](folder)
    defaults = {"model": tiny(), "train_dataset": PAIRS, "processing_class": tokenizer()}
    return make(args=sft_config(**fields | (config or {})), **defaults | arguments, **options)


@pytest.mark.parametrize("feature", FEATURES)
def test_observe_matches_sft_trainer(feature, untrained):
    stock = build(SFTTrainer, feature, untrained)
    stock.train()
    ours = build(SRTTrainer, feature, untrained, curation_mode="observe")
    ours.train()
    assert_same_weights(stock, ours)
    assert {decision["status"] for decision in log(ours)} == {"ok"}


@pytest.mark.parametrize("mode", ["filter", "reweight"])
@pytest.mark.parametrize("feature", FEATURES)
def test_curation_trains(feature, mode, untrained):
    trainer = build(SRTTrainer, feature, untrained, curation_mode=mode, keep_ratio=0.5)
    before = weights(trainer.model)
    trainer.train()
    assert 1e-5 < (weights(trainer.model) - before).abs().max() < 1
    assert len(kept(trainer)) / len(log(trainer)) == pytest.approx(0.5 if mode == "filter" else 1, abs=0.1)


@pytest.mark.parametrize(
    "feature",
    [
        "LoRA",
        "full-sequence loss",
        "assistant_only_loss",
        "custom collator",
        "dft",
        "label smoothing",
        "compute_loss_func",
        "formatting_func",
        "padding_free",
    ],
)
def test_keeping_every_row_takes_sft_trainers_step(feature, untrained):
    one_step = {"per_device_train_batch_size": 24, "learning_rate": 1.0}
    stock = build(SFTTrainer, feature, untrained, one_step)
    stock.train()
    ours = build(SRTTrainer, feature, untrained, one_step, selection_policy="random")
    ours.train()
    assert_same_weights(stock, ours)


def test_packing_fills_steps_as_stock_packing_does():
    data, per_step = completions(toy_rows(400)), []
    for make, options in ((SFTTrainer, {}), (SRTTrainer, {"keep_ratio": 0.5})):
        trainer = make(tiny(), sft_config(packing=True), train_dataset=data, processing_class=tokenizer(), **options)
        trainer.train()
        per_step.append(trainer._total_train_tokens / trainer.state.global_step)
    assert per_step[1] == pytest.approx(per_step[0], rel=0.1)


def test_evaluation_is_never_filtered_and_early_stopping_works():
    options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "learning_rate": 0.0}
    trainer = trained(
        PAIRS, eval_dataset=PAIRS, keep_ratio=0.5, num_train_epochs=9, callbacks=[EarlyStoppingCallback(1)], **options
    )
    stock = SFTTrainer(tiny(), sft_config(), train_dataset=PAIRS, eval_dataset=PAIRS, processing_class=tokenizer())
    assert trainer.state.global_step == 2
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"])


@pytest.mark.parametrize("door", ["trainer", "callback"])
def test_changes_made_after_construction_are_honoured(door):
    labels = []

    def collate(rows):
        labels.extend(row["labels"] for row in rows)
        return padding_collator()(rows)

    trainer = build(SRTTrainer if door == "trainer" else SFTTrainer, "full-sequence loss", None)
    if door == "callback":
        trainer.add_callback(SRTCallback(trainer, train_dataset=PAIRS))
    masked = trainer.train_dataset.map(lambda row: {"labels": [-100] * (len(row["labels"]) - 2) + row["labels"][-2:]})
    trainer.train_dataset, trainer.data_collator = masked.select(range(10, 20)), collate
    trainer.train()
    assert sorted(decision["index"] for decision in log(trainer)) == list(range(10, 20))
    assert [sum(label != -100 for label in row) for row in labels] == [2] * 10


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"data": [row | {"image": "a.png"} for row in ROWS]}, "Only text"),
        ({"parallelism_config": ParallelismConfig(tp_size=2)}, "FSDP2"),
        ({"auto_find_batch_size": True}, "per_device_train_batch_size"),
        ({"truncation_mode": "keep_end"}, "keep_start"),
        ({"peft_config": PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")}, "Use LoRA"),
        ({"dataset_kwargs": {"skip_prepare_dataset": True}}, "input_ids"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(changes, message):
    with pytest.raises(ValueError, match=message):
        curated(**{"data": PAIRS} | changes)


def test_the_callback_refuses_what_it_cannot_curate():
    class OwnLoader(SFTTrainer):
        def get_train_dataloader(self):
            return super().get_train_dataloader()

    with pytest.raises(ValueError, match="train_dataset="):
        SRTCallback(build(SFTTrainer, "packing", None))
    with pytest.raises(ValueError, match="_get_train_sampler"):
        SRTCallback(build(OwnLoader, "LoRA", None))
    with pytest.raises(ValueError, match="already curated"):
        SRTCallback(curated(PAIRS))
