"""Conversations in the shapes that people's files have. Every text is different, so that each can be looked for."""

from pathlib import Path

import trl
from helpers import tokenizer, turns

from srt.data.files import load_data
from srt.data.survey import encoder_for
from srt.options import ColumnOptions

TEMPLATES = {path.stem: path for path in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))}

SYSTEM, ASKED, ANSWER, RESULT = "Speak as a keeper.", "Where is the yak?", "It is on the hill.", "hill, row 9"
WRONG, AGAIN, THOUGHT = "Gone for good.", "Look once more.", "Yaks climb."
SCHEMA = {"type": "object", "properties": {"beast": {"type": "string", "description": "Which one"}}}
TOOL = {"name": "find", "description": "Find a beast", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TOOL}]
ARGUMENTS = {"beast": "highland yak"}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}
TOOL_USE = [
    *turns(ASKED),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": RESULT, "tool_call_id": "abcdefghi"},
    {"role": "assistant", "content": ANSWER},
]
RETRY = [*turns(ASKED), {"role": "assistant", "content": WRONG, "weight": 0}, *turns(AGAIN, ANSWER)]


def words_with(template):
    return tokenizer(chat_template=TEMPLATES[template].read_text())


def sharegpt(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


def encoded(rows, words, columns=None, **settings):
    data = load_data(rows)
    encoder = encoder_for(data, words, ColumnOptions(**columns or {}), **settings)
    return encoder, encoder.encode(list(data), range(len(data)))


def sample_of(row, words, **settings):
    return encoded([row], words, **settings)[1][0]


def answers(sample, words):
    return [words.decode(sample.ids[start:stop]).strip() for start, stop in sample.response_spans]


def labelled(labels, words):
    return words.decode([label for label in labels if label != -100])
