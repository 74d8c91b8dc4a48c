"""How curation joins a trainer, and what it asks of the libraries."""

import ast

import pytest
import torch
from helpers import (
    ROOT,
    assert_same_weights,
    completions,
    curated,
    kept,
    log,
    settings,
    sft_config,
    tiny,
    tokenizer,
    toy_rows,
    trained,
)
from transformers import Trainer
from trl import SFTTrainer

from srt import SRTCallback, SRTConfig, SRTTrainer

DATA = completions(toy_rows(16))


def stock(make=SFTTrainer, **changes):
    return make(tiny(), sft_config(**changes), train_dataset=DATA, processing_class=tokenizer())


@pytest.mark.parametrize("was_added", [False, True])
def test_a_callback_curates_only_while_it_is_added(was_added, capsys):
    plain, trainer = stock(), stock()
    plain.train()
    callback = SRTCallback(trainer, train_dataset=DATA, keep_ratio=0.5)
    if was_added:
        trainer.add_callback(callback)
        trainer.remove_callback(SRTCallback)
    trainer.train()
    assert_same_weights(plain, trainer, tolerance=0)
    assert "isn't curated" in capsys.readouterr().err

    trainer.add_callback(SRTCallback(trainer, train_dataset=DATA, keep_ratio=0.25))
    trainer.train()
    assert len(kept(trainer)) == 4


def test_a_callback_on_another_trainer_is_refused():
    other = stock()
    other.add_callback(SRTCallback(stock(), train_dataset=DATA))
    with pytest.raises(ValueError, match="the trainer that it was made for"):
        other.train()


def test_no_method_is_patched_onto_the_trainer():
    trainer = trained(DATA, keep_ratio=0.5)
    assert [name for name in vars(trainer) if callable(getattr(SFTTrainer, name, None))] == []


def test_keywords_reach_the_trainers_config_but_not_the_users():
    args = SRTConfig(**settings())
    trainer = SRTTrainer(tiny(), args, train_dataset=DATA, processing_class=tokenizer(), keep_ratio=0.5)
    assert (trainer.args.to_dict()["keep_ratio"], args.keep_ratio) == (0.5, 1.0)


@pytest.mark.parametrize("hook", ["get_batch_samples", "_save_rng_state"])
def test_a_hook_that_has_gone_is_named_at_construction(monkeypatch, hook):
    monkeypatch.delattr(Trainer, hook)
    with pytest.raises(RuntimeError, match=f"transformers .*has no `{hook}`"):
        curated(DATA)


def test_a_hook_that_is_no_longer_called_stops_the_run(monkeypatch):
    trainer = curated(DATA, curation_mode="observe")
    monkeypatch.setattr("srt.training.mixin.CurationMixin.get_batch_samples", Trainer.get_batch_samples)
    with pytest.raises(RuntimeError, match="without calling `get_batch_samples`"):
        trainer.train()


def test_weights_that_cannot_be_applied_are_an_error(student):
    class LastTokenOnly(SFTTrainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(input_ids=inputs["input_ids"], logits_to_keep=1).logits[:, 0]
            return torch.nn.functional.cross_entropy(logits, inputs["input_ids"][:, -1])

    trainer = LastTokenOnly(student, sft_config(), train_dataset=DATA)
    trainer.add_callback(SRTCallback(trainer, train_dataset=DATA, curation_mode="reweight"))
    with pytest.raises(ValueError, match="weights couldn't be applied"):
        trainer.train()


def test_off_trains_on_a_random_share_and_scores_nothing():
    model, passes = tiny(), []
    trainer = curated(toy_rows(8) * 8, model, curation_mode="off", keep_ratio=0.25, drop_duplicates=True)
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer.train()
    assert len(kept(trainer)) == 16 and {each["reason"] for each in log(trainer)} == {"selected", "outranked"}
    assert {each["ifd"] for each in log(trainer)} == {None}
    assert passes[-4:] == [True] * 4 and len(passes) == 6  # two passes try the unpadded path


def test_private_names_of_other_libraries_are_few_and_in_one_module():
    trees = {path: ast.parse(path.read_text()) for path in (ROOT / "srt").rglob("*.py")}

    def names(tree, *kinds):
        found = (getattr(node, field) for node in ast.walk(tree) for kind, field in kinds if isinstance(node, kind))
        return {name for name in found if isinstance(name, str) and name.isidentifier() and name[0] == "_" != name[1:2]}

    upstream = trees.pop(ROOT / "srt/upstream.py")
    borrowed = names(upstream, (ast.Attribute, "attr"), (ast.keyword, "arg"), (ast.Constant, "value"))
    assert len(borrowed) <= 15
    own = {"_replace", "_asdict"}  # a named tuple's are public
    for tree in trees.values():
        stored = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store))
        own |= names(tree, (ast.FunctionDef, "name")) | {
            getattr(node, "attr", getattr(node, "id", "")) for node in stored
        }
    used = set().union(*(names(tree, (ast.Attribute, "attr"), (ast.keyword, "arg")) for tree in trees.values()))
    assert used - own == set() and not used & borrowed
