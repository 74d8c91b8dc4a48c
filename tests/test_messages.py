"""Turns, tools, marks and columns, however they are written, and through every template that TRL ships."""

import json
from collections import Counter

import pytest
from datasets import Dataset
from helpers import PROMPT, tokenizer, toy_rows, turns
from shapes import (
    AGAIN,
    ANSWER,
    ARGUMENTS,
    ASKED,
    CALL,
    RESULT,
    RETRY,
    SCHEMA,
    SYSTEM,
    TEMPLATES,
    THOUGHT,
    TOOL,
    TOOL_USE,
    TOOLS,
    WRONG,
    answers,
    encoded,
    labelled,
    sample_of,
    sharegpt,
    words_with,
)

from srt.data.encoding import Encoder
from srt.data.forms import last_exchange
from srt.data.rendering import Renderer
from srt.data.sample import answer_places
from srt.data.survey import check_usable, describe_reading

QWEN = words_with("qwen2_5")
FUNCTION = CALL["function"]
AS_TEXT = FUNCTION | {"arguments": json.dumps(ARGUMENTS)}
REASONED = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}
TAGGED = f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"


def turn(role, content=None, **more):
    return {"role": role, "content": content, **more}


def around(call, result, **columns):
    return {"messages": [*turns(ASKED), call, result, turn("assistant", ANSWER)], "tools": TOOLS} | columns


WITH_TOOLS = {
    "openai": around(turn("assistant", tool_calls=[CALL | {"function": AS_TEXT}]), turn("tool", RESULT)),
    "old openai": {
        "messages": around(turn("assistant", function_call=AS_TEXT), turn("function", RESULT, name="find"))["messages"],
        "functions": [TOOL],
    },
    "roles": around(turn("tool_call", json.dumps(FUNCTION)), turn("tool_response", RESULT)),
    "sharegpt": {
        "conversations": sharegpt(
            ("human", ASKED), ("function_call", json.dumps(FUNCTION)), ("observation", RESULT), ("gpt", ANSWER)
        ),
        "tools": json.dumps([TOOL]),
    },
    "anthropic": around(
        turn("assistant", [{"type": "tool_use", "id": "7", "name": "find", "input": ARGUMENTS}]),
        turn("user", [{"type": "tool_result", "tool_use_id": "7", "content": [{"type": "text", "text": RESULT}]}]),
        tools=[{"name": "find", "description": "Find a beast", "input_schema": SCHEMA}],
    ),
    "bedrock": around(
        turn("assistant", [{"toolUse": {"toolUseId": "7", "name": "find", "input": ARGUMENTS}}]),
        turn("user", [{"toolResult": {"toolUseId": "7", "content": [{"text": RESULT}]}}]),
        tools=[{"toolSpec": {"name": "find", "description": "Find a beast", "inputSchema": {"json": SCHEMA}}}],
    ),
}
WITH_SYSTEM = {
    "developer": {"messages": [turn("developer", SYSTEM), *turns(ASKED, ANSWER)]},
    "sharegpt": {"conversations": sharegpt(("system", SYSTEM), ("Human", ASKED), ("GPT", ANSWER))},
    "a column": {"system": SYSTEM, "conversations": sharegpt(("human", ASKED), ("gpt", ANSWER))},
    "a column of parts": {"system": [{"text": SYSTEM}], "messages": turns([{"text": ASKED}], [{"text": ANSWER}])},
    "said twice": {"system": SYSTEM, "messages": [turn("system", SYSTEM), *turns(ASKED, ANSWER)]},
    "values": {"system": SYSTEM, "messages": turns(*([{"type": "text", "value": each}] for each in (ASKED, ANSWER)))},
    "two sides": {"system": SYSTEM, "prompt": turns(ASKED), "completion": ANSWER},
    "a cell": {"System": SYSTEM, "messages": json.dumps(turns(ASKED, ANSWER))},
}


@pytest.mark.parametrize("dialect", WITH_TOOLS)
def test_tool_calls_read_alike(dialect):
    expected = QWEN.apply_chat_template(TOOL_USE, tools=TOOLS, return_dict=False)
    assert list(sample_of(WITH_TOOLS[dialect], QWEN).ids) == expected


@pytest.mark.parametrize("shape", WITH_SYSTEM)
def test_roles_parts_and_system_prompts_read_alike(shape):
    encoder, (sample,) = encoded([WITH_SYSTEM[shape]], QWEN)
    assert sample.messages == [turn("system", SYSTEM), *turns(ASKED, ANSWER)]
    assert list(sample.ids) == QWEN.apply_chat_template(sample.messages, return_dict=False)
    assert encoder.rewritten(sample, WRONG, AGAIN).messages == [turn("system", SYSTEM), *turns(AGAIN, WRONG)]


def test_a_call_has_its_own_arguments_only():
    calls = [{"beast": "yak", "near": None}, {"legs": 4, "share": 0.3}]
    rows = [
        {
            "messages": [
                *turns(ASKED),
                turn("assistant", "", tool_calls=[{"function": {"name": "find", "arguments": each}}]),
            ]
        }
        for each in calls
    ]
    for data, first in ((rows, calls[0]), (Dataset.from_list(rows), {"beast": "yak"})):  # Arrow has lost that null
        texts = [answers(sample, QWEN)[0] for sample in encoded(data, QWEN)[1]]
        assert json.dumps(first) in texts[0] and json.dumps(calls[1]) in texts[1]


# Each has a row, the texts that are context, and a text from each answer.
SHAPES = {
    "sharegpt": ({"conversations": sharegpt(("human", ASKED), ("gpt", ANSWER))}, [ASKED], [ANSWER]),
    "system": ({"system": SYSTEM, "messages": turns(ASKED, WRONG, AGAIN, ANSWER)}, [SYSTEM, AGAIN], [WRONG, ANSWER]),
    "marked": ({"messages": RETRY}, [ASKED, WRONG, AGAIN], [ANSWER]),
    "tools": ({"messages": TOOL_USE, "tools": TOOLS}, [ASKED, RESULT], [ARGUMENTS["beast"], ANSWER]),
    "reasoning": ({"messages": [*turns(ASKED), REASONED]}, [ASKED], [THOUGHT]),
    "tags": ({"messages": turns(ASKED, TAGGED)}, [ASKED], [THOUGHT]),
}


def test_every_template_trains_on_the_whole_row_or_names_what_it_drops():
    words, usable = tokenizer(), Counter()
    encoders = {shape: encoded([row], QWEN)[0] for shape, (row, *_) in SHAPES.items()}
    for name, path in TEMPLATES.items():
        words.chat_template = path.read_text()
        for shape, (row, context, said) in SHAPES.items():
            renderer = Renderer(words, encoders[shape].renderer.schema)
            (sample,) = Encoder(renderer, assistant_only_loss=name.endswith("_training")).encode([row], [0])
            if sample.status != "ok":
                assert sample.status.startswith("template_") and sample.detail, (name, shape)
                continue
            usable[shape] += 1
            text, found, trained = words.decode(sample.ids), answers(sample, words), labelled(sample.labels, words)
            assert all(each in text and each not in "".join(found) for each in context), (name, shape)
            assert all(each in span and each in trained for each, span in zip(said, found, strict=True)), (name, shape)
            assert shape != "marked" or WRONG[:4] not in trained, name
    assert usable["sharegpt"] == usable["marked"] == len(TEMPLATES) and min(usable.values()) > len(TEMPLATES) / 4


@pytest.mark.parametrize(
    "template, messages, status",
    [
        ("llama3", TOOL_USE, "template_drops_tool_call"),
        ("qwen2_5", [*turns(ASKED), REASONED], "template_drops_reasoning"),
        ("qwen2_5", [*turns(ASKED), turn("narrator", WRONG), turn("assistant", ANSWER)], "template_drops_turn"),
        ("deepseekv3", turns(ASKED, TAGGED), "template_drops_reasoning"),
        ("gemma", [turn("system", SYSTEM), *turns(ASKED, ANSWER)], "template_failed"),
    ],
)
def test_a_pool_that_the_template_cuts_is_refused(template, messages, status):
    with pytest.raises(ValueError, match=f"`{status}`.* It (drops|says: System role)"):
        check_usable(encoded([{"messages": messages}], words_with(template))[1])


def test_earlier_reasoning_may_be_hidden_and_a_rewrite_drops_the_old():
    words = words_with("qwen3")
    last = turn("assistant", [{"type": "thinking", "thinking": "Try the hill."}, {"type": "text", "text": WRONG}])
    rows = [{"messages": [*turns(ASKED), REASONED, *turns(AGAIN), each]} for each in (last, REASONED)]
    encoder, samples = encoded(rows, words)
    assert answers(samples[0], words) == [ANSWER, f"Try the hill.\n</think>\n\n{WRONG}"]
    for sample in samples:
        rewrite = encoder.rewritten(sample, "By the pond.")
        assert rewrite.messages[-1] == turn("assistant", "By the pond.") and rewrite.messages[1] == REASONED


def test_the_plain_template_trains_on_reasoning():
    assert answers(sample_of({"messages": [*turns(ASKED), REASONED]}, tokenizer()), QWEN) == [TAGGED]


@pytest.mark.parametrize("mark", [{"weight": 0.0}, {"train": False}, {"loss": False}, {"masked": True}])
@pytest.mark.parametrize("assistant_only_loss", [False, True])
def test_a_marked_turn_is_context(mark, assistant_only_loss):
    words, messages = words_with("qwen3_training"), turns(ASKED, WRONG, AGAIN, ANSWER)
    messages[1] |= mark
    encoder, (sample,) = encoded([{"messages": messages}], words, assistant_only_loss=assistant_only_loss)
    assert (answers(sample, words), answer_places(sample.messages), sample.response) == ([ANSWER], [3], ANSWER)
    for each in (sample, encoder.rewritten(sample, "By the pond.")):
        trained = labelled(each.labels, words)
        assert WRONG in words.decode(each.ids) and WRONG not in trained and each.response in trained
        assert trained.count("<|im_end|>") == (1 if assistant_only_loss else 3)


def test_a_teacher_is_not_given_a_marked_last_turn():
    assert last_exchange(sample_of({"messages": turns(AGAIN, ANSWER) + RETRY[:2]}, QWEN).messages) == (0, 1)


@pytest.mark.parametrize(
    "row, status",
    [
        ({"messages": turns(ASKED, WRONG, AGAIN, " ")}, "empty_response"),
        ({"messages": turns(ASKED, "", AGAIN, ANSWER)}, "empty_turn"),
        ({"messages": turns(ASKED, WRONG, None, ANSWER)}, "empty_turn"),
        ({"messages": RETRY[:2]}, "excluded"),
        ({"messages": turns(ASKED, ANSWER), "Weight": "0.0"}, "excluded"),
        ({"messages": turns([{"type": "image_url", "image_url": "a.png"}], ANSWER)}, "not_text"),
        ({"messages": turns("\ud800", ANSWER)}, "malformed"),
    ],
)
def test_a_faulty_conversation_has_a_cause_and_no_labels(row, status):
    sample = sample_of(row, QWEN)
    assert (sample.status, sample.is_trainable) == (status, False)


@pytest.mark.parametrize("row", [{"messages": turns(AGAIN, WRONG, ASKED, "")}, {"question": ASKED, "answer": None}])
def test_an_empty_answer_can_be_filled(row):
    encoder, (sample,) = encoded([row], QWEN)
    rewrite = encoder.rewritten(sample, ANSWER)
    assert sample.messages[-2:] == turns(ASKED, "") and rewrite.status == "ok"
    assert answers(rewrite, QWEN)[-1] == ANSWER and ANSWER in labelled(rewrite.labels, QWEN)


@pytest.mark.parametrize(
    "row, asked",
    [
        ({"instruction": "Be brief.", "question": ASKED}, f"Be brief.\n\n{ASKED}"),
        ({"instruction": ASKED, "input": "a map", "context": "a note"}, f"{ASKED}\n\na map\n\na note"),
        ({"instruction": ASKED, "question": 17, "prompt": f"Q: {ASKED}"}, ASKED),
        ({"instruction": "", "input": ASKED}, ASKED),
        ({"prompt": turns(ASKED)}, ASKED),
    ],
)
def test_columns_that_are_clear_are_used(row, asked):
    sample = sample_of(row | {"answer": ANSWER}, QWEN)
    assert (sample.status, QWEN.decode(sample.ids)) == ("ok", f"<s>{PROMPT.format(asked)}{ANSWER}</s>")


def test_an_input_does_not_pass_for_a_lost_instruction():
    rows = [*toy_rows(2), {"instruction": " ", "input": "a map", "output": ANSWER}]
    assert [sample.status for sample in encoded(rows, QWEN)[1]] == ["ok", "ok", "empty_instruction"]


def test_a_system_column_leads_a_prompt_and_a_history_may_be_a_cell():
    sample = sample_of({"system": SYSTEM, "prompt": ASKED, "completion": ANSWER}, QWEN)
    assert QWEN.decode(sample.ids) == f"<s>{SYSTEM}\n\n{ASKED}{ANSWER}</s>"
    row = {"instruction": AGAIN, "output": ANSWER, "history": json.dumps([[ASKED, WRONG]])}
    assert sample_of(row, QWEN).messages == turns(ASKED, WRONG, AGAIN, ANSWER)


def test_a_dialogue_among_ordinary_answers_is_text():
    dialogue = json.dumps(turns(AGAIN, WRONG))
    assert encoded([*toy_rows(2), {"instruction": ASKED, "output": dialogue}], QWEN)[1][2].response == dialogue


def test_a_chosen_conversation_trains_on_its_last_answer():
    rows = [{"prompt": AGAIN, "chosen": turns(ASKED, WRONG, AGAIN, ANSWER), "rejected": turns(ASKED, WRONG)}]
    encoder, (sample,) = encoded(rows, QWEN, {"response_column": "chosen"})
    assert (labelled(sample.labels, QWEN), answers(sample, QWEN)) == (f"{ANSWER}</s>", [ANSWER])
    assert encoder.rewritten(sample, "Here.").row["chosen"] == turns(ASKED, WRONG, AGAIN, "Here.")
    assert describe_reading(Dataset.from_list(rows), encoder).endswith("`chosen` (answer). Leaving `rejected` unused.")


@pytest.mark.parametrize(
    "row, message, remedy",
    [
        ({"problem": ASKED, "solution": ANSWER, "answer": 9}, "`answer` and `solution`", {"response_column": "answer"}),
        ({"question": ASKED, "query": AGAIN, "answer": ANSWER}, "`question` and `query`", {"input_column": "query"}),
        ({"question": ASKED, "answer": [ANSWER, WRONG]}, "`answer` holds lists", {"response_column": "answer"}),
        ({"question": ASKED, "answer": ANSWER, "label": False}, "`label` is false.*rename it to `weight`", None),
    ],
)
def test_ambiguous_columns_are_named(row, message, remedy):
    with pytest.raises(ValueError, match=message):
        encoded([row], QWEN)
    assert sample_of(row, QWEN, columns=remedy, only_scores=remedy is None).status == "ok"
