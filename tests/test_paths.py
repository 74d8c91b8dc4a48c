"""Which path scoring and training take, and that each is right. A GPU's paths are forced on the CPU."""

from dataclasses import replace

import pytest
import torch
from families import save_family
from helpers import curated, kept, log, lora, quantized, saved, tiny, toy_rows, weights
from test_scoring import plain_loss
from test_training import direct_step
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from srt.kernels.tree import Query, TokenTree
from srt.models import load_model
from srt.scoring.student import Student
from srt.training.passes import Leeway


@pytest.fixture
def stock_pass(monkeypatch):
    """As on a GPU."""
    found = Leeway.of
    monkeypatch.setattr(Leeway, "of", lambda *given: replace(found(*given), may_replace=False))
    monkeypatch.delattr("srt.training.passes.unpadded")


def one_step(rows, model, **changes):
    return curated(rows, model, **{"max_steps": 1, "learning_rate": 1.0, "max_grad_norm": 0} | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"pad_to_multiple_of": 128, "activation_checkpointing": True},
        {"padding_free": True, "max_length": None, "pad_to_multiple_of": 16},
        {"packing": True, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
        {"curation_mode": "reweight"},
    ],
    ids=str,
)
def test_the_stock_pass_drops_rows_late_and_keeps_the_gradient_of_the_rest(student, stock_pass, changes):
    rows, forwarded = toy_rows(80, spoiled=0.3), []
    trainer = one_step(rows, student, **{"gradient_accumulation_steps": 4} | changes)
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: forwarded.append(inputs.get("labels", torch.empty(0)).ge(0).sum()), with_kwargs=True
    )
    trainer.train()
    chosen, reference = kept(trainer), load_model(student)
    assert any(each["reason"] == "misaligned" for each in log(trainer))
    if "curation_mode" not in changes:  # reweighting decides before the pass
        assert sum(forwarded) > sum(each["response_tokens"] + 1 for each in chosen)
    step = weights(trainer.model) - weights(reference)
    torch.testing.assert_close(step, direct_step(reference, rows, chosen), atol=2e-5, rtol=0)


@pytest.mark.parametrize("four_bit", [False, True])
def test_both_passes_give_the_same_scores_verdicts_and_step(student, four_bit, request):
    def outcome():
        torch.manual_seed(0)
        settings = {"bf16": four_bit, "activation_checkpointing": True, "gradient_accumulation_steps": 4}
        model = quantized(student) if four_bit else student
        trainer = one_step(toy_rows(80, spoiled=0.3), model, peft_config=lora(), **settings)
        before = weights(trainer.model)
        trainer.train()
        reasons, losses = ([each[name] for each in log(trainer)] for name in ("reason", "loss_response"))
        return reasons, losses, weights(trainer.model) - before

    our_reasons, our_losses, our_step = outcome()
    request.getfixturevalue("stock_pass")
    reasons, losses, step = outcome()
    assert reasons == our_reasons and "misaligned" in reasons
    assert losses == pytest.approx(our_losses, abs=0.1 if four_bit else 1e-4)
    assert torch.cosine_similarity(step, our_step, dim=0) > 0.99


def test_the_stock_pass_pads_little(stock_pass):
    rows = [row | {"output": row["output"] * (1 + 5 * (place % 4 == 0))} for place, row in enumerate(toy_rows(16))]
    trainer, masks = one_step(rows, tiny(), curation_mode="off", gradient_accumulation_steps=4), []
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: masks.append(inputs["attention_mask"].flatten()) if "labels" in inputs else None,
        with_kwargs=True,
    )
    trainer.train()
    assert len(masks) == 4 and torch.cat(masks).float().mean() > 0.75


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3-moe"])
def test_real_families_take_the_packed_path(family, dtype, tmp_path, capsys):
    model = load_model(save_family(family, tmp_path), dtype)
    student, ids = Student(model), list(range(4, 44))  # longer than Gemma's sliding window
    (losses,) = student.losses([Query.of(tuple(ids[:5]), tuple(ids[5:]))]).values()
    assert student.packs and "slower path" not in capsys.readouterr().err
    assert losses.mean() == pytest.approx(plain_loss(model.float(), ids[:5], ids[5:]), abs=student.rounding)


def test_a_fallback_is_explained_once(capsys):
    student = Student(tiny("lfm2", layer_types=["conv", "full_attention"]))
    for asker in (student, student, student.alone()):
        asker.losses([Query.of((4,), (5, 6))])
    assert capsys.readouterr().err.count("slower path, with padded batches: the model has conv layers") == 1


@pytest.mark.parametrize("four_bit", [False, True])
def test_rows_that_see_each_other_are_caught_in_half_precision(four_bit, tmp_path, monkeypatch, capsys):
    model = tiny(initializer_range=0.035)
    model = quantized(saved(model, tmp_path)) if four_bit else model.bfloat16()
    assert Student(model).packs
    visible = TokenTree.visible
    monkeypatch.setattr(TokenTree, "visible", lambda *given: torch.ones_like(visible(*given)).tril())
    assert not Student(model).packs
    assert float(capsys.readouterr().err.split("is off by ")[1].split()[0]) < 0.24  # too little for a fixed bound


def test_a_flat_guess_over_a_large_vocabulary_is_not_mistaken_for_a_fault():
    model = tiny(vocab_size=49152, hidden_size=16)
    assert Student(model, autocast=lambda: torch.autocast("cpu", torch.bfloat16)).packs


def test_fsdp2_in_mixed_precision_takes_the_packed_path():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model, mesh = tiny(), distributed.init_device_mesh("cpu", (1,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        assert Student(model, autocast=lambda: torch.autocast("cpu", torch.bfloat16)).packs
    finally:
        distributed.destroy_process_group()
