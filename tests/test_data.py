"""A test for each line of the table of forms in docs/data.md, and for files as people save them."""

import json
import random

import pytest
from datasets import Dataset
from helpers import (
    CHATML,
    DATA,
    PROMPT,
    assert_same_weights,
    log,
    needs_data,
    sft_config,
    tiny,
    tokenizer,
    toy_rows,
    trained,
    turns,
)
from trl import SFTTrainer

import srt
from srt.data.files import load_data, whole_dataset, write_rows
from srt.data.survey import encoder_for
from srt.options import ColumnOptions

CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {"at": "fox"}}}],
}


def pretokenized(x, y):
    prompt, answer = (
        tokenizer()(PROMPT.format(x))["input_ids"],
        tokenizer()(y + "</s>", add_special_tokens=False)["input_ids"],
    )
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


# Each has a row, its options, and whether SFTTrainer takes it too.
FORMS = {
    "alpaca": (lambda x, y: {"instruction": x, "input": "", "output": y}, {}, False),
    "dolly": (lambda x, y: {"Instruction": x, "CONTEXT": "a note", "Response": y}, {}, False),
    "question": (lambda x, y: {"question": x, "answer": y}, {}, False),
    "named": (lambda x, y: {"ask": x, "say": y}, {"instruction_column": "ask", "response_column": "SAY"}, False),
    "completion": (lambda x, y: {"prompt": x + "\n", "completion": y}, {}, True),
    "chat completion": (lambda x, y: {"prompt": turns(x, y)[:1], "completion": turns(x, y)[1:]}, {}, True),
    "messages": (
        lambda x, y: {"messages": [{"role": "system", "content": "Be brief."}, *turns("hi", "ho", x, y)]},
        {},
        True,
    ),
    "tool calls": (
        lambda x, y: {"messages": [*turns(x), CALL, {"role": "tool", "content": "1"}, *turns(x, y)[1:]]},
        {},
        True,
    ),
    "parts": (lambda x, y: {"messages": turns(*([{"type": "text", "text": each}] for each in (x, y)))}, {}, False),
    "sharegpt": (
        lambda x, y: {"conversations": [{"from": "human", "value": x}, {"from": "gpt", "value": y}]},
        {},
        False,
    ),
    "pretokenized": (pretokenized, {}, True),
    "text with sources": (lambda x, y: {"instruction": x, "output": y, "text": f"Q: {x}\nA:\n{y}"}, {}, True),
    "text with a marker": (lambda x, y: {"text": f"Q: {x}\nA:\n{y}"}, {"response_marker": "\nA:"}, True),
}


def rows_in(form):
    return [FORMS[form][0](row["instruction"], row["output"]) for row in toy_rows(6)]


def encode(rows, words, **options):
    data = load_data(rows)
    encoder = encoder_for(data, words, ColumnOptions(**options))
    return encoder, encoder.encode(list(data), range(len(data)))


def last_answer(sample, words):
    return words.decode(sample.ids[slice(*sample.response_spans[-1])])


@pytest.mark.parametrize("template", [None, CHATML], ids=["base", "chat"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_its_answer_found_and_can_be_rewritten(form, template):
    words = tokenizer(chat_template=template)
    encoder, samples = encode(rows_in(form), words, **FORMS[form][1])
    assert [last_answer(sample, words) for sample in samples] == [row["output"] for row in toy_rows(6)]
    rewrite = encoder.rewritten(samples[0], "A new answer.")
    (again,) = encoder.encode([rewrite.row], [0])
    assert last_answer(again, words) == "A new answer." and again.ids == rewrite.ids
    assert rewrite.row.keys() == samples[0].row.keys() and again.messages[:-1] == samples[0].messages[:-1]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_and_matches_sft_trainer_where_that_takes_it(form):
    _, options, is_stock = FORMS[form]
    data = Dataset.from_list(rows_in(form))
    ours = trained(
        data, words=tokenizer(chat_template=CHATML), curation_mode="observe" if is_stock else "filter", **options
    )
    assert [decision["status"] for decision in log(ours)] == ["ok"] * 6
    if is_stock:
        stock = SFTTrainer(tiny(), sft_config(), train_dataset=data, processing_class=tokenizer(chat_template=CHATML))
        stock.train()
        assert list(stock.train_dataset["input_ids"]) == list(ours.train_dataset["input_ids"])
        assert_same_weights(stock, ours)


THINKING = CHATML.replace("{% generation %}", "{% if loop.last %}<think>\n\n</think>\n\n{% endif %}{% generation %}")
TRIMMING = "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}</s>{% endfor %}"
PIECES = ["fox", "A red", " ", "\n", "### Response:\n", "<|im_end|>", "assistant\n", "{x}", "한국어", "🦊", "[user]"]


@pytest.mark.parametrize(
    "template", [None, CHATML, THINKING, TRIMMING], ids=["plain", "chatml", "thinking", "trimming"]
)
def test_spans_are_found_whatever_the_text_holds(template):
    rng, words = random.Random(0), tokenizer(chat_template=template)
    texts = [
        ["".join(rng.choices(PIECES, k=rng.randint(0, 4))) + "fox" for _ in range(rng.choice([2, 4, 6]))]
        for _ in range(100)
    ]
    _, samples = encode([{"messages": turns(*each)} for each in texts], words)
    for sample, each in zip(samples, texts, strict=True):
        found = [words.decode(sample.ids[start:stop]).strip() for start, stop in sample.response_spans]
        assert found == [answer.strip() for answer in each[1::2]]


def test_text_with_no_pair_lists_the_accepted_forms():
    with pytest.raises(ValueError, match=r"Accepted forms.*response_marker"):
        srt.score("no/such-model", [{"text": "Once upon a time"}], tokenizer())


AWKWARD = [
    {"instruction": f"Say {value}", "output": value} for value in ("None", "NA", "007", "1.50", 'a;b,"c"\nd', "=1+1")
]


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv", ".tsv", ".parquet"])
def test_values_stay_the_text_they_are(tmp_path, suffix):
    write_rows(AWKWARD, tmp_path / f"rows{suffix}")
    assert list(load_data(tmp_path / f"rows{suffix}")) == AWKWARD


def test_a_saved_data_set_and_a_hub_layout(tmp_path):
    Dataset.from_list(AWKWARD).save_to_disk(tmp_path / "saved")
    write_rows(AWKWARD, tmp_path / "repository" / "train.parquet")
    assert list(load_data(tmp_path / "saved")) == list(load_data(tmp_path / "repository")) == AWKWARD


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", "\ufeffq;a\r\n\r\nadd;7\r\n;\r\nsay;1.50\r\n"),
        ("a.csv", "q, a\nadd, 7\nsay, 1.50"),
        ("a.jsonl", '{"q": "add", "a": 7}\r{"q": "say", "a": 1.50}'),
        ("a.CSV", "q\ta\nadd\t7\nsay\t1.50"),
        ("a.jsonl", '\ufeff{"q": "add", "a": 7}\r\n\r\n{"Q": "say", "A": 1.50}\r\n'),
        ("a.json", '{"data": [{"q": "add", "a": 7}, {"q": "say", "a": "1.50"}]}'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert list(load_data(tmp_path / name)) == [{"q": "add", "a": "7"}, {"q": "say", "a": "1.50"}]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", b"My data\nask,say\nx,y\n", "title"),
        ("a.csv", "q,a\né,y\n".encode("cp1252"), "UTF-8"),
        ("a.json", b'[{"q": "x", "a": ', "not valid JSON"),
        ("a.jsonl", b"", "no rows"),
        ("a.xlsx", b"PK", "file types"),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_data(tmp_path / name)


def test_bad_rows_neither_stop_a_run_nor_vanish(tmp_path, capsys):
    lines = [json.dumps({"messages": turns(row["instruction"], row["output"])}) for row in toy_rows(8)]
    lines[2:2] = ['{"messages": [', '{"messages": "hello"}', json.dumps({"messages": turns("fox " * 200, "A fox")})]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    decisions = sorted(log(trained(tmp_path / "rows.jsonl")), key=lambda decision: decision["index"])
    assert [each["status"] for each in decisions] == ["ok"] * 2 + ["malformed"] * 2 + ["response_truncated"] + [
        "ok"
    ] * 6
    said = capsys.readouterr().err
    assert "cuts 9.1% of 11 rows" in said and "line 3" in said


OTHER_SHAPES = ("coachlm_revisions", "tasks_12")  # the benchmarks make rows from these


@needs_data
@pytest.mark.parametrize(
    "path",
    sorted(path for path in DATA.glob("*") if path.suffix not in (".md", ".txt") and path.stem not in OTHER_SHAPES),
    ids=lambda path: path.name,
)
def test_public_data_sets_train_and_score(path):
    data, model = whole_dataset(path), tiny(max_position_embeddings=4096)
    data = data.select(range(min(len(data), 10)))
    assert list(srt.score(model, data, tokenizer(chat_template=CHATML), max_length=2048)["status"]).count("ok") >= 7
    data = data.remove_columns({"label"} & set(data.column_names))
    trainer = trained(data, model, max_length=2048, max_steps=1)
    assert any(decision["decision"] == "kept" for decision in log(trainer))
