"""What a step does to the weights."""

import random

import pytest
import torch
from helpers import (
    PROMPT,
    assert_same_weights,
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
from peft import get_peft_model
from transformers import TrainerCallback, set_seed
from trl import SFTTrainer

from srt import SRTCallback, SRTConfig, SRTTrainer
from srt.curation.health import NothingToLearnError
from srt.models import load_model
from srt.training.batches import share_out


@pytest.mark.parametrize("four_bit", [False, True])
def test_observe_trains_as_sft_trainer_does(untrained, four_bit):
    trainers = []
    for make, options in ((SFTTrainer, {}), (SRTTrainer, {"curation_mode": "observe", "keep_ratio": 0.5})):
        model = quantized(untrained) if four_bit else tiny(attention_dropout=0.2)
        args = sft_config(gradient_accumulation_steps=2, num_train_epochs=2, bf16=four_bit)
        set_seed(0)
        data = completions(toy_rows(21))
        trainers.append(
            make(model, args, train_dataset=data, processing_class=tokenizer(), peft_config=lora(0.2), **options)
        )
        before = weights(trainers[-1].model)
        trainers[-1].train()
    assert (weights(trainers[1].model) - before).abs().max() > 1e-3
    assert_same_weights(*trainers, tolerance=1e-6)
    assert sorted(decision["index"] for decision in log(trainers[1])) == sorted([*range(21)] * 2)


def direct_step(model, rows, decisions):
    words, total, tokens = tokenizer(), 0, 0
    for decision in decisions:
        row = rows[decision["index"]]
        prompt = words(PROMPT.format(row["instruction"]))["input_ids"]
        answer = words(row["output"] + "</s>", add_special_tokens=False)["input_ids"]
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        total += decision["weight"] * torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        tokens += decision["weight"] * len(answer)
    (total / tokens).backward()
    return -torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize(
    "batch, accumulation, more",
    [
        (12, 1, {}),
        (3, 4, {}),
        (1, 12, {}),
        (4, 3, {"padding_free": True, "max_length": None}),
        (4, 3, {"neftune_noise_alpha": 1e-9}),
    ],
)
@pytest.mark.parametrize("mode", ["filter", "reweight"])
def test_a_step_is_the_gradient_of_the_kept_rows(student, mode, batch, accumulation, more):
    rows = toy_rows(80, spoiled=0.3)
    trainer = curated(
        rows,
        student,
        curation_mode=mode,
        keep_ratio=0.5,
        max_steps=1,
        learning_rate=1.0,
        max_grad_norm=0,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        **more,
    )
    reference = load_model(student)
    trainer.train()
    chosen = kept(trainer)
    assert 0 < len(chosen) < len(log(trainer))
    assert (len({decision["weight"] for decision in chosen}) > 1) == (mode == "reweight")
    step = weights(trainer.model) - weights(reference)
    torch.testing.assert_close(step, direct_step(reference, rows, chosen), atol=2e-5, rtol=0)


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split"])
@pytest.mark.parametrize("batch, accumulation", [(3, 1), (1, 2)])
@pytest.mark.parametrize("mode", ["filter", "reweight"])
def test_a_packed_step_is_the_gradient_of_the_kept_rows(student, mode, batch, accumulation, strategy):
    rows = toy_rows(80, spoiled=0.3)
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    one_step = {"max_steps": 1, "learning_rate": 1.0, "max_grad_norm": 0}
    options = {"curation_mode": mode, "keep_ratio": 0.5, "packing": True, "packing_strategy": strategy}
    trainer, reference = trained(rows, student, **sizes | one_step | options), load_model(student)
    assert batch * accumulation < len(kept(trainer)) < len(log(trainer))
    step = weights(trainer.model) - weights(reference)
    torch.testing.assert_close(step, direct_step(reference, rows, kept(trainer)), atol=2e-5, rtol=0)


@pytest.mark.parametrize("batch, accumulation, packing", [(12, 1, False), (2, 6, False), (2, 2, True)])
def test_a_row_that_fails_in_the_training_pass_leaves_no_trace(student, batch, accumulation, packing):
    rows = toy_rows(80, spoiled=0.3)
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation, "packing": packing}
    trainer = trained(rows, student, max_steps=1, learning_rate=1.0, max_grad_norm=0, **sizes)
    reference, chosen = load_model(student), kept(trainer)
    assert any(each["reason"] == "misaligned" and each["estimated"] for each in log(trainer))
    step = weights(trainer.model) - weights(reference)
    torch.testing.assert_close(step, direct_step(reference, rows, chosen), atol=2e-5, rtol=0)
    only_kept = trained(
        [rows[each["index"]] for each in chosen], student, curation_mode="off", per_device_train_batch_size=80
    )
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(
        only_kept.state.log_history[-1]["train_loss"], rel=1e-3
    )


@pytest.mark.parametrize(
    "kind, shape",
    [
        ("gemma2", {"head_dim": 16, "sliding_window": 6, "final_logit_softcapping": 2.0}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("qwen2", {}),
    ],
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_gradients_are_right_on_other_architectures(kind, shape, checkpointing):
    rows, config = toy_rows(8), lora()
    config.init_lora_weights = False
    trainer = curated(
        rows,
        tiny(kind, **shape),
        peft_config=config,
        max_steps=1,
        learning_rate=1.0,
        max_grad_norm=0,
        activation_checkpointing=checkpointing,
    )
    reference = get_peft_model(tiny(kind, **shape), config)
    reference.load_state_dict(trainer.model.state_dict())
    trainer.train()
    step = weights(trainer.model) - weights(reference)
    torch.testing.assert_close(step, direct_step(reference, rows, kept(trainer)), atol=2e-5, rtol=0)


def test_filtering_in_4_bit_has_the_stock_gradient_even_after_evaluation(untrained):
    steps, data = [], completions(toy_rows(8))
    for make, options in ((SFTTrainer, {}), (SRTTrainer, {"selection_policy": "random"})):
        set_seed(0)
        args = sft_config(bf16=True, per_device_train_batch_size=8, learning_rate=1.0)
        trainer = make(
            quantized(untrained), args, train_dataset=data, processing_class=tokenizer(), peft_config=lora(), **options
        )
        before = weights(trainer.model)
        if options:
            trainer.evaluate(trainer.train_dataset)
        trainer.train()
        steps.append(weights(trainer.model) - before)
    assert torch.cosine_similarity(*steps, dim=0) > 0.999


def test_rejected_rows_get_no_backward_pass():
    model, tokens = tiny(), []
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: tokens.append(inputs[0].numel() * torch.is_grad_enabled())
    )
    trained(toy_rows(64), model, keep_ratio=0.25)
    filtered = sum(tokens)
    trained(toy_rows(64), model)
    assert filtered < (sum(tokens) - filtered) / 3


def test_scores_come_from_the_live_student():
    first, *_, last = (
        each for each in log(trained(toy_rows(8), num_train_epochs=4, learning_rate=0.5)) if each["index"] == 0
    )
    assert last["loss_response"] < first["loss_response"] - 0.1 and last["ifd"] != first["ifd"]


def test_a_step_with_no_rows_leaves_the_weights_alone():
    seen, calls = [], iter([1.0, None, 1.0])

    class Watch(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            seen.append(weights(model))

    trained(
        toy_rows(12),
        optim="adamw_torch",
        weight_decay=0.1,
        policy=lambda rows: [next(calls)] * len(rows),
        callbacks=[Watch()],
    )
    assert torch.equal(seen[0], seen[1]) and not torch.equal(seen[1], seen[2])


@pytest.mark.parametrize("ratio, steps", [(0.3, 8), (0.5, 13), (1.0, 25)])
def test_an_epoch_draws_each_row_once_and_keeps_the_ratio(ratio, steps, capsys):
    trainer = trained(toy_rows(100), keep_ratio=ratio, selection_policy="random")
    assert sorted(decision["index"] for decision in log(trainer)) == list(range(100))
    assert (len(kept(trainer)), trainer.state.global_step) == (100 * ratio, steps)
    said = capsys.readouterr().err
    assert f"see 100 rows and train on up to {100 * ratio:.0f}, in {steps} steps" in said and "takes 25" in said


def test_the_log_is_strict_json_without_text():
    rows = [*toy_rows(7), {"instruction": "red fox", "output": ""}]
    trainer = trained(rows)
    decisions = {decision["index"]: decision for decision in log(trainer)}
    assert (decisions[7]["reason"], decisions[7]["status"], decisions[7]["ifd"]) == (
        "unscorable",
        "empty_response",
        None,
    )
    assert decisions[0].keys() >= {
        "step",
        "epoch",
        "estimated",
        "origin",
        "decision",
        "weight",
        "rifd",
        "bits_per_byte",
    }
    assert "lives" not in str(decisions) and "nan" not in str(decisions)


@pytest.mark.parametrize("rows", [16, 2000])
def test_a_run_that_keeps_nothing_fails_with_the_cause(rows):
    trainer = curated(toy_rows(rows), min_ifd=50.0, per_device_train_batch_size=16)
    with pytest.raises(NothingToLearnError, match="Lower `min_ifd`"):
        trainer.train()
    assert len(log(trainer)) < 300


@pytest.mark.parametrize(
    "options, message",
    [
        ({"keep_ratio": 50}, "at most 1"),
        ({"curation_mode": "drop"}, "filter, reweight, observe"),
        ({"min_ifd": 2, "max_ifd": 1}, "below"),
        ({"reflect_on": ["bad"]}, "misaligned"),
        ({"teacher_base_url": "http://127.0.0.1:1/v1"}, "needs `teacher_model`"),
        ({"select_within": "topic"}, "the columns are"),
        ({"keep_rate": 0.5}, "Unknown curation option"),
        ({"train_dataset": [{"title": "a"}]}, "Accepted forms"),
        ({"train_dataset": [{"q": "a " * 300, "a": "b"}]}, "Raise `max_length`"),
    ],
)
def test_bad_options_and_data_fail_before_the_model_loads(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SRTTrainer(
            "no/such-model", sft_config(), processing_class=tokenizer(), **{"train_dataset": toy_rows(4)} | options
        )


def test_the_config_checks_itself():
    with pytest.raises(ValueError, match="keep_ratio"):
        SRTConfig(keep_ratio=0)


class Subclass(SFTTrainer):
    pass


@pytest.mark.parametrize("packing", [False, True])
def test_both_doors_make_the_same_decisions(student, packing):
    rows = toy_rows(60, spoiled=0.3)
    rows[3]["instruction"] = "fox " * 200  # TRL drops it
    data = completions(rows)
    ours = trained(data, student, keep_ratio=0.5, packing=packing)
    theirs = Subclass(student, sft_config(packing=packing), train_dataset=data)
    theirs.add_callback(SRTCallback(theirs, train_dataset=data, keep_ratio=0.5))
    theirs.train()
    assert log(ours) == log(theirs) and len(log(ours)) == 60
    assert_same_weights(ours, theirs)


def test_the_callback_says_what_it_counts_without_raw_rows(student, capsys):
    trainer = SFTTrainer(student, sft_config(), train_dataset=completions(toy_rows(8)))
    trainer.add_callback(SRTCallback(trainer))
    trainer.train()
    assert "counts the trainer's prepared rows" in capsys.readouterr().err
    assert [decision["status"] for decision in log(trainer)] == ["ok"] * 8


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_shared_out_evenly_and_once(seed):
    rng = random.Random(seed)
    shares, capacity = rng.randint(1, 6), rng.randint(1, 5)
    lengths = [rng.randint(1, 200) for _ in range(rng.randint(1, shares * capacity))]
    dealt = share_out(lengths, shares, capacity)
    assert sorted(place for share in dealt for place in share) == list(range(len(lengths)))
    assert max(map(len, dealt)) <= capacity
    loads = [sum(lengths[place] for place in share) for share in dealt]
    assert max(loads) - min(loads) <= max(lengths)
