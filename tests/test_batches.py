"""What reaches the model, by both doors: the right text, and no loss on what is marked."""

import re
from datetime import date, datetime

import pytest
from datasets import Dataset
from helpers import kept, log, sft_config, tiny, toy_rows, turns
from shapes import AGAIN, ANSWER, ASKED, SYSTEM, WRONG, labelled, sharegpt, words_with
from trl import SFTTrainer

from srt import SRTCallback, SRTTrainer
from srt.data.rendering import Renderer
from srt.options import ColumnOptions
from srt.training.data import Formatting, TrainingData

ROWS = toy_rows(8)
CHATS = Dataset.from_list([{"messages": turns(ASKED, ANSWER, row["instruction"], row["output"])} for row in ROWS])


def farm_row(row, weight=1, last=None):
    conversation = sharegpt(("human", ASKED), ("gpt", WRONG), ("human", AGAIN), ("gpt", last or row["output"]))
    marked = [each | {"weight": int(each["value"] != WRONG)} for each in conversation]
    return {"system": SYSTEM, "conversations": marked, "weight": weight}


FARM = Dataset.from_list([farm_row(ROWS[0], 0, "Left out."), farm_row(ROWS[0], last=" "), *map(farm_row, ROWS[2:])])


def built(door, data, words, mode="filter", **config):
    arguments = {"train_dataset": data, "processing_class": words}
    model, args = tiny(max_position_embeddings=1024), sft_config(**{"max_length": 512} | config)
    options = {"curation_mode": mode, "selection_policy": "random"}
    if door == "trainer":
        return SRTTrainer(model, args, **arguments, **options)
    trainer = SFTTrainer(model, args, **arguments)
    if door != "stock":
        trainer.add_callback(SRTCallback(trainer, train_dataset=data if door == "callback" else None, **options))
    return trainer


def trained_text(trainer):
    """All that the collator is given: the text, and the part of it that has labels."""
    rows, collate, words = [], trainer.data_collator, trainer.processing_class
    trainer.data_collator = lambda batch: rows.extend(batch) or collate(batch)
    trainer.train()
    return "".join(words.decode(row["input_ids"]) for row in rows), "".join(
        labelled(row["labels"], words) for row in rows
    )


@pytest.mark.parametrize("mode", ["filter", "observe"])
@pytest.mark.parametrize(
    "door, is_stream, config",
    [
        ("trainer", False, {}),
        ("trainer", False, {"assistant_only_loss": True}),
        ("trainer", False, {"packing": True}),
        ("trainer", True, {"max_steps": 2, "assistant_only_loss": True}),
        ("callback", False, {}),
        ("callback", False, {"packing": True}),
        ("callback", True, {"max_steps": 2}),
        ("callback", True, {"max_steps": 2, "packing": True}),
        ("callback without rows", False, {}),
    ],
)
def test_sharegpt_with_marks(door, is_stream, config, mode):
    trainer = built(door, FARM.to_iterable_dataset() if is_stream else FARM, words_with("llama3"), mode, **config)
    text, trained = trained_text(trainer)
    assert SYSTEM in text and WRONG in text and "human" not in text and "gpt" not in text
    assert "Left out" not in text and WRONG not in trained and all(row["output"] in trained for row in ROWS[2:])
    assert (ASKED in trained) != ("assistant_only_loss" in config)
    assert trained.count(ASKED) <= trained.count("lives in")  # nothing of the row with no last answer
    if not is_stream and door != "callback without rows":
        statuses = {decision["index"]: decision["status"] for decision in log(trainer)}
        assert [statuses[index] for index in range(8)] == ["excluded", "empty_response", *["ok"] * 6]


@pytest.mark.parametrize("keeps_columns", [True, False])
def test_a_scripts_mask_outlasts_the_correction(keeps_columns):
    trainer = built("stock", FARM, words := words_with("llama3"))

    def from_the_last_answer(row):
        start = max(place for place in range(len(row["labels"])) if "gpt" in words.decode(row["labels"][place:]))
        return {"labels": [-100] * (start + 12) + row["labels"][start + 12 :]}

    rows = trainer.train_dataset.map(from_the_last_answer).select([5, 3])
    trainer.train_dataset = rows if keeps_columns else rows.select_columns(["input_ids", "labels"])
    trainer.add_callback(SRTCallback(trainer, train_dataset=FARM, selection_policy="random"))
    text, trained = trained_text(trainer)
    assert "human" not in text and SYSTEM in text and sorted(each["index"] for each in kept(trainer)) == [3, 5]
    assert ROWS[3]["output"] in trained and ASKED not in trained and SYSTEM not in trained


@pytest.mark.parametrize("roles", [("human", "gpt"), ("user", "assistant")])
def test_rows_that_trl_renders_as_nothing_come_back(roles):
    rows = [{"conversations": sharegpt(*zip(roles, (ASKED, WRONG), strict=True))}]
    rows += [{"conversations": sharegpt(("human", row["instruction"]), ("gpt", row["output"]))} for row in ROWS[1:]]
    words = words_with("qwen3")
    pool = pool_of(built("stock", Dataset.from_list(rows), words).train_dataset, words, Dataset.from_list(rows))
    assert [(each.index, each.status) for each in pool.reference()] == [(index, "ok") for index in range(8)]


@pytest.mark.parametrize("door", ["trainer", "callback"])
def test_a_tokenized_row_can_be_left_out(door):
    words = words_with("llama3")
    texts = [words([row["instruction"], row["output"]])["input_ids"] for row in ROWS[:3]]
    rows = [{"input_ids": x + y, "labels": [-100] * len(x) + y, "weight": n} for n, (x, y) in enumerate(texts)]
    _, trained = trained_text(built(door, Dataset.from_list(rows), words, "observe"))
    assert [row["output"] in trained for row in ROWS[:3]] == [False, True, True]


def test_an_empty_images_column_trains_and_the_run_shows_what_it_reads(capsys):
    built("trainer", CHATS.add_column("images", [[]] * 8), words_with("qwen2_5"), assistant_only_loss=True).train()
    said = capsys.readouterr().err
    assert "Reading the columns `messages` (turns). Leaving `images` unused." in said
    assert re.search(rf"{ASKED[:-1]}\?<\|im_end\|>\s<\|im_start\|>assistant\s?\[\[\s?{ANSWER}", said)


def pool_of(prepared, words, data=CHATS):
    training, formatting = TrainingData(data, ColumnOptions(), sft_config(max_length=512)), Formatting(words)
    is_ours = prepared is None
    prepared = training.prepare(training.raw, formatting, False, None) if is_ours else prepared
    return training.pool(training.adopt(prepared, formatting, is_ours), formatting, None)


def test_a_drawn_row_is_not_rendered_again_unless_its_ids_have_changed(monkeypatch):
    pool = pool_of(None, words_with("qwen2_5"), FARM)
    expected = pool.encoder.encode([FARM[2]], [2])[0]
    ids = pool.prepared[1]["input_ids"]
    (moved,) = pool.encoder.encode([FARM[2]], [2], [pool.prepared[1] | {"input_ids": [0, *ids], "labels": [0, *ids]}])
    assert moved.response_ids == expected.response_ids and WRONG not in labelled(moved.labels, pool.encoder.tokenizer)
    monkeypatch.delattr(Renderer, "render")
    (drawn,) = pool.at([1])
    assert vars(drawn) | {"example": None} == vars(expected)


@pytest.mark.parametrize("door", ["trainer", "stock"])
@pytest.mark.parametrize("template", ["llama3_2", "gptoss"])
def test_midnight_changes_nothing(template, door, monkeypatch):
    def set_day(day):
        clock = type("Clock", (datetime,), {"now": lambda: datetime(2031, day.month, day.day), "today": lambda: day})
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        monkeypatch.setattr("srt.data.rendering.date", clock)

    set_day(date(2031, 5, 31))
    words = words_with(template)
    prepared = built(door, CHATS, words).train_dataset
    before = pool_of(prepared, words).rendering_digest()
    set_day(date(2031, 6, 1))
    pool = pool_of(prepared, words)
    assert pool.rendering_digest() == before == pool_of(None, words).rendering_digest()
    for sample, row, example in zip(pool.at(range(8)), ROWS, prepared, strict=True):
        assert (list(sample.ids), words.decode(sample.response_ids)) == (example["input_ids"], ANSWER + row["output"])
    rewrite = pool.encoder.rewritten(sample, WRONG, AGAIN)
    assert rewrite.row["messages"] == turns(ASKED, ANSWER, AGAIN, WRONG) and rewrite.labels == rewrite.ids
