"""The questions and answer files of AlpacaEval and MT-Bench."""

import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from datasets import Dataset

from srt.data.forms import Chat, Completion, Pair, detect_form, find_column
from srt.data.sample import Message, Row, UnusableRow, is_trained, text_of
from srt.data.tables import preview
from srt.evaluation.answers import Answerer, Prompt
from srt.options import ColumnOptions

Task = Callable[[Answerer, str], list[Row]]


def task_for(data: Dataset, columns: ColumnOptions, output: Path) -> Task:
    """The work to do once a model is loaded. Questions with `turns` are MT-Bench's."""
    if "turns" in data.column_names:
        if output.suffix != ".jsonl":
            raise ValueError("MT-Bench reads JSON Lines, so end --output in .jsonl.")
        return partial(_mt_bench, list(data))
    # Questions need no answers, so a blank one is supplied.
    form = detect_form([row | {"output": None} for row in preview(data)], columns)
    if form is None:
        raise ValueError(f"No instructions found in the columns {data.column_names}. Set --instruction_column.")
    rows = list(data)
    return partial(_alpaca_eval, rows, [_prompt(form, row, index) for index, row in enumerate(rows)])


class Exchange(NamedTuple):
    prompt: Prompt
    answer: str


def last_exchange_of(form: Pair | Chat, row: Row) -> Exchange:
    """A usable row's last answer, and what comes before it. The answer is blank where it can't be asked for."""
    *before, last = form.messages(row)
    is_answer = last["role"] == "assistant" and is_trained(last) and not last.get("tool_calls")
    if not (is_answer and text_of(before, "user").strip()):
        return Exchange("", "")
    return Exchange(form.prompt(row) if isinstance(form, Completion) else before, last["content"])


def _prompt(form: Pair | Chat, row: Row, index: int) -> Prompt:
    try:
        messages = form.messages(row)
    except UnusableRow as error:
        raise ValueError(f"Row {index} is `{error}`. Mend or remove it.") from None
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not text_of(messages, "user").strip():
        raise ValueError(f"Row {index} has no instruction. Mend or remove it.")
    return form.prompt(row) if isinstance(form, Completion) else messages


def _alpaca_eval(rows: list[Row], prompts: list[Prompt], answerer: Answerer, name: str) -> list[Row]:
    dataset = find_column(list(rows[0]), "dataset")
    return [
        {
            "instruction": prompt if isinstance(prompt, str) else text_of(prompt, "user"),
            "output": answer,
            "generator": name,
        }
        | ({"dataset": row[dataset]} if dataset else {})
        for row, prompt, answer in zip(rows, prompts, answerer.answer(prompts), strict=True)
    ]


def _mt_bench(rows: list[Row], answerer: Answerer, name: str) -> list[Row]:
    chats: list[list[Message]] = [[] for _ in rows]
    for turn in range(max(len(row["turns"]) for row in rows)):
        going_on = [(row, chat) for row, chat in zip(rows, chats, strict=True) if turn < len(row["turns"])]
        for row, chat in going_on:
            chat.append({"role": "user", "content": row["turns"][turn]})
        for (_, chat), answer in zip(going_on, answerer.answer([chat for _, chat in going_on]), strict=True):
            chat.append({"role": "assistant", "content": answer})
    return [
        {
            "question_id": row.get("question_id", index),
            "answer_id": uuid.uuid4().hex,
            "model_id": name,
            "choices": [{"index": 0, "turns": [message["content"] for message in chat[1::2]]}],
            "tstamp": time.time(),
        }
        for index, (row, chat) in enumerate(zip(rows, chats, strict=True))
    ]
