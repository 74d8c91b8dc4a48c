"""`srt merge`."""

import json
from pathlib import Path

import pytest
import torch
from families import save_family
from helpers import (
    CHATML,
    chats,
    command,
    lora,
    quantized,
    saved,
    tiny,
    tokenizer,
    toy_rows,
    trained,
    turns,
    write_lines,
)
from peft import LoraConfig, get_peft_model
from transformers import pipeline

from srt.models import load_model, load_tokenizer


def assert_answers_alike(run, tmp_path):
    rows, merged = toy_rows(3, seed=7), tmp_path / "merged"
    command("merge", run, "--output", merged)
    questions, answers = write_lines(tmp_path / "questions.jsonl", rows), tmp_path / "answers.json"
    command("generate", questions, "--model", run, "--output", answers, "--max_new_tokens", 12)
    chat = pipeline("text-generation", str(merged), max_new_tokens=12, clean_up_tokenization_spaces=False)
    replies = [chat(turns(row["instruction"]))[0]["generated_text"][-1]["content"].strip() for row in rows]
    assert replies == [each["output"] for each in json.loads(answers.read_text())]
    assert not list(merged.glob("adapter*")) and "quantization" not in (merged / "config.json").read_text()
    return chat


def train(base, tmp_path, data=None, words=None):
    run = str(tmp_path / "run")
    trained(data or toy_rows(8), base, words, peft_config=lora(), output_dir=run, max_length=512).save_model()
    return run


def test_a_4_bit_run_merges_with_its_template_and_card(student, tmp_path):
    assert_answers_alike(train(quantized(student), tmp_path), tmp_path)
    assert "### Response" in (tmp_path / "merged/chat_template.jinja").read_text()
    assert "library_name: transformers" in (tmp_path / "merged/README.md").read_text()


def test_a_base_that_was_published_in_4_bits_is_unpacked(student, tmp_path):
    assert_answers_alike(train(saved(quantized(student), tmp_path / "base"), tmp_path), tmp_path)


def test_the_end_of_a_turn_stops_the_merged_model(student, tmp_path):
    words = tokenizer(chat_template=CHATML)
    chat = assert_answers_alike(train(student, tmp_path, chats(toy_rows(8)), words), tmp_path)
    assert words.convert_tokens_to_ids("<|im_end|>") in chat.model.generation_config.eos_token_id


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3", "qwen3-moe"])
def test_multimodal_and_expert_models_merge(family, tmp_path):
    base = save_family(family, tmp_path / "base")
    assert_answers_alike(train(base, tmp_path, chats(toy_rows(4)), load_tokenizer(base)), tmp_path)


@pytest.mark.parametrize(
    "reach",
    [
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"trainable_token_indices": [2, 3]},
    ],
    ids=str,
)
def test_changes_to_a_tied_head_or_embedding_survive(reach, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", **reach)
    adapted = get_peft_model(load_model(saved(tiny(tie_word_embeddings=True), tmp_path / "base")), config)
    for parameter in filter(lambda each: each.requires_grad, adapted.parameters()):
        torch.nn.init.normal_(parameter, std=0.05)
    adapted.save_pretrained(tmp_path / "run")
    command("merge", tmp_path / "run", "--output", tmp_path / "merged")
    ids = torch.arange(9)[None]
    torch.testing.assert_close(load_model(str(tmp_path / "merged"))(ids).logits, adapted.eval()(ids).logits)


def test_only_an_untouched_merge_is_replaced(untrained, tmp_path):
    def contents(folder):
        return {path: path.read_bytes() for path in Path(folder).iterdir()}

    edited, added_to = tmp_path / "edited", tmp_path / "added_to"
    for output in (edited, edited, added_to):
        command("merge", untrained, "--output", output)
    (edited / "chat_template.jinja").write_text("mine")
    (added_to / "notes.txt").write_text("mine")
    for output in (edited, added_to, untrained):
        before = contents(output)
        with pytest.raises(SystemExit, match="didn't write"):
            command("merge", untrained, "--output", output)
        assert contents(output) == before
