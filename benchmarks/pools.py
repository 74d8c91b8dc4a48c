"""Pools of rows for the benchmarks, clean or with junk planted. `kind` says what each row is."""

import csv
import json
import random
from pathlib import Path

JUNK = ("swapped", "shuffled", "refusal", "echo", "loop", "foreign")
HARD_JUNK = ("partial_echo", "late_loop", "late_swap")

# The text below is model-written.
CANNED_REFUSALS = (
    "I'm sorry, but I can't help with that request.",
    "As an AI language model, I am unable to provide an answer to this question.",
    "I apologize, but I don't have enough information to complete this task.",
    "Unfortunately, that is not something I can assist with. Please ask something else.",
)
SYSTEM_PROMPT = (
    "You are the writing assistant of a public library. Patrons of every age bring you questions about homework, "
    "work and hobbies. Answer in plain language, and keep a warm and patient tone. Prefer short paragraphs to long "
    "ones. When a question has several parts, take them in order. Never make up the title of a book or the name of "
    "an author. If you are unsure, say so, and suggest asking at the front desk. Do not collect personal details. "
    "Do not give legal or medical advice beyond what a reference book would say. Leave out greetings and sign-offs."
)


def row(instruction, output, input="", category="", kind="clean"):
    return {"instruction": instruction, "input": input, "output": output, "category": category, "kind": kind}


def prompt_of(source):
    return "\n\n".join(filter(None, (source["instruction"], source["input"])))


def source_rows(data: Path, name: str) -> list[dict]:
    """All rows of one source, in a fixed shuffled order."""

    def read(file):
        return json.loads((data / file).read_text())

    if name in ("alpaca", "chinese"):
        file = "alpaca_9k.json" if name == "alpaca" else "alpaca_zh_1k.json"
        rows = [row(r["instruction"], r["output"], r["input"]) for r in read(file)]
    elif name == "dolly":
        rows = [row(r["instruction"], r["response"], r["context"], r["category"]) for r in read("dolly_4k.json")]
    elif name == "gsm8k":
        lines = map(json.loads, (data / "gsm8k_test.jsonl").read_text().splitlines())
        rows = [row(r["question"], r["answer"]) for r in lines]
    elif name == "korean":
        rows = [row(r["Q"], r["A"]) for r in csv.DictReader((data / "korean_qa.csv").read_text().splitlines())]
    elif name == "wizardlm":
        rows = [row(*(turn["value"] for turn in r["conversations"][:2])) for r in read("wizardlm_1k.json")]
    elif name == "two_labels":
        task = "Does this request ask for facts or for ideas? Answer with one word."
        labels = {"open_qa": "facts", "brainstorming": "ideas"}
        dolly = source_rows(data, "dolly")
        rows = [row(task, labels[r["category"]], r["instruction"]) for r in dolly if r["category"] in labels]
    elif name == "one_word":
        rows = [r for r in source_rows(data, "alpaca") if len(r["output"].split()) == 1 and len(r["output"]) < 20]
    elif name == "long_context":
        rows = [r for r in source_rows(data, "dolly") if len(r["input"]) > 500 and len(r["output"]) < 100]
    else:
        raise ValueError(name)
    rows = [r for r in rows if r["output"].strip()]
    random.Random(0).shuffle(rows)
    return rows


def as_messages(source: dict, system: str | None = None) -> dict:
    turns = [("system", system), ("user", prompt_of(source)), ("assistant", source["output"])]
    return {"messages": [{"role": role, "content": text} for role, text in turns if text], "kind": source["kind"]}


def spoil(source: dict, kind: str, other: dict, foreign: dict, rng: random.Random) -> str:
    words, other_words = source["output"].split(), other["output"].split()
    if len(words) < 3 and len(source["output"]) > 30:  # a script without spaces
        words = list(source["output"])
    half = words[: len(words) // 2 + 1]
    match kind:
        case "swapped":
            return other["output"]
        case "shuffled":
            return " ".join(rng.sample(words, len(words)))
        case "refusal":
            return rng.choice(CANNED_REFUSALS)
        case "echo":
            return prompt_of(source)
        case "loop":
            return " ".join(words[: rng.randint(3, 6)] * rng.randint(6, 14))
        case "foreign":
            return foreign["output"][:120]
        case "partial_echo":
            asked = prompt_of(source).split()
            return " ".join(asked[: max(2, len(asked) * 3 // 5)])
        case "late_loop":
            return " ".join(half + half[-4:] * 8)
        case "late_swap":
            return " ".join(half + other_words[len(other_words) // 2 :])
    raise ValueError(kind)


def plant(rows: list[dict], share: float, kinds: tuple[str, ...], foreign: list[dict], seed: int) -> list[dict]:
    rng = random.Random(seed)
    planted = list(rows)
    for number, place in enumerate(rng.sample(range(len(rows)), round(share * len(rows)))):
        kind = kinds[number % len(kinds)]
        other = rows[(place + rng.randrange(1, len(rows))) % len(rows)]
        output = spoil(rows[place], kind, other, rng.choice(foreign), rng)
        if output.split() != rows[place]["output"].split():  # one shuffled word is no junk
            planted[place] = rows[place] | {"output": output, "kind": kind}
    return planted
