"""Pools with the faults that real data has, and with good rows that look like faults. `kind` says what each row is."""

import json
import random
from itertools import groupby
from pathlib import Path

import pools

LATE_FAULTS = ("cut_off", "runs_on", "debris", "bad_earlier_turn")
MINORITIES = ("copying", "extraction", "table", "code")

# The text below is model-written.
_DEBRIS = (
    "Share this: Facebook Twitter Pinterest Email",
    "Posted by admin on March 3, 2019 | 4 Comments | Filed under Uncategorized",
    "Click here to subscribe to our newsletter and never miss an update!",
    "</div></div><footer class='site-footer'>Copyright 2021. All rights reserved.</footer>",
    "Home > Blog > Articles > Next post »",
    "This site uses cookies to improve your experience. Accept | Learn more",
    "Was this answer helpful? Yes No Report abuse",
    "Read more at www.example.com/articles?id=20417&ref=rss",
    "You must be logged in to post a comment. Log in or Register",
    "Advertisement - Continue Reading Below",
)
_CAPITALS = ("Restore the capital letters.\n\n{}", "{}\n\nPut the capitals back.", "Fix the casing of this text: {}")
_OPENS_WITH = ("{}\n\nWhat is this passage about? Give its name only.", "{}\n\nName the subject of the text above.")
_TABLES = ("Make a table of these words and their lengths: {}", "Tag each of these words as SHORT or LONG: {}")


def lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def tasks(data: Path, start: int, stop: int) -> list[dict]:
    """The same slice of each of twelve short tasks. `accepted` holds every right answer."""
    return [
        pools.row(each["definition"], each["outputs"][0], each["input"], task) | {"accepted": each["outputs"]}
        for task, rows in groupby(lines(data / "tasks_12.jsonl"), lambda each: each["task"])
        for each in list(rows)[start:stop]
    ]


def mislabel(rows: list[dict], share: float, seed: int) -> list[dict]:
    """Some rows get a wrong answer, from another row of the same task."""
    rng, spoiled = random.Random(seed), list(rows)
    for place in rng.sample(range(len(rows)), round(share * len(rows))):
        row = rows[place]
        others = [each for each in rows if each["category"] == row["category"]]
        wrong = rng.choice([each["output"] for each in others if each["output"] not in row["accepted"]])
        spoiled[place] = row | {"output": wrong, "kind": "mislabelled"}
    return spoiled


def chats(data: Path, start: int, count: int, share_each: float, seed: int) -> list[dict]:
    """Conversations of one or two exchanges, from Alpaca and Dolly, with each late fault planted in a share of them."""
    rng = random.Random(seed)
    sources = [pools.source_rows(data, name)[start:] for name in ("alpaca", "dolly")]
    supply = (row for pair in zip(*sources, strict=False) for row in pair if len(json.dumps(row)) < 700)
    planted = [kind for kind in LATE_FAULTS for _ in range(round(share_each * count))]
    kinds = planted + ["clean"] * (count - len(planted))
    rng.shuffle(kinds)
    rows = []
    for kind in kinds:
        exchanges = [next(supply) for _ in range(2 if kind == "bad_earlier_turn" or rng.random() < 0.3 else 1)]
        while kind == "cut_off" and len(exchanges[-1]["output"].split()) < 8:
            exchanges[-1] = next(supply)
        words, other = exchanges[-1]["output"].split(" "), next(supply)
        if kind == "bad_earlier_turn":
            exchanges[0] = exchanges[0] | {"output": other["output"]}
        elif kind != "clean":
            spoiled = {
                "cut_off": " ".join(words[: int(len(words) * rng.uniform(0.3, 0.8))]),
                "runs_on": " ".join(words) + rng.choice([" ", "\n\n"]) + other["instruction"] + "\n" + other["output"],
                "debris": " ".join(words) + rng.choice([" ", "\n", "\n\n"]) + rng.choice(_DEBRIS),
            }
            exchanges[-1] = exchanges[-1] | {"output": spoiled[kind]}
        turns = [turn for each in exchanges for turn in pools.as_messages(each)["messages"]]
        rows.append({"messages": turns, "kind": kind, "category": ""})
    return rows


def minority(data: Path, task: str, start: int, count: int) -> list[dict]:
    """Good rows whose answers copy their input, or repeat themselves."""
    if task == "code":
        marks = ("def ", "SELECT ", "function ", "public ", "</")
        found = [row for row in pools.source_rows(data, "alpaca") if any(mark in row["output"] for mark in marks)]
        return [row | {"category": task} for row in (found * 3)[start : start + count]]
    passages = dict.fromkeys(row["input"].split(". ")[0] + "." for row in pools.source_rows(data, "dolly"))
    passages = [text for text in passages if 60 < len(text) < 200 and 3 < text.find(" is ") < 40]
    rows = []
    for number, text in enumerate(passages[start : start + count]):
        words = [word for word in text.split() if word.isalpha()][:9]
        if task == "copying":
            asked, answer = _CAPITALS[number % 3].format(text.lower()), text
        elif task == "extraction":
            asked, answer = _OPENS_WITH[number % 2].format(text), text.partition(" is ")[0]
        elif number % 2:
            asked = _TABLES[1].format(" ".join(words))
            answer = " ".join("LONG" if len(word) > 8 else "SHORT" for word in words)
        else:
            asked = _TABLES[0].format(", ".join(words))
            answer = "| Word | Letters |\n|---|---|\n" + "\n".join(f"| {word} | {len(word)} |" for word in words)
        rows.append(pools.row(asked, answer, category=task))
    return rows


def judged_answers(data: Path, source: str) -> list[dict]:
    """Public answers with their labels, right and wrong in turn. The solutions are all one model's."""
    if source == "gsm8k":
        rows = [each for each in lines(data / "gsm8k_model_solutions.jsonl") if each["model"] == "175b_verification"]
    else:
        rows = [each for each in lines(data / "halueval_general.jsonl") if len(each["output"]) < 900]
    right, wrong = ([each for each in rows if (each["label"] == "ok") == is_ok] for is_ok in (True, False))
    pairs = zip(right, wrong, strict=False)
    return [pools.row(each["instruction"], each["output"], kind=each["label"]) for pair in pairs for each in pair]


def by_shape(data: Path, shape: str) -> list[dict]:
    """Clean rows of one shape: `alpaca`, `wizardlm`, `code` or `multi_turn`."""
    if shape == "code":
        return list({row["output"]: row for row in minority(data, "code", 0, 400)}.values())
    if shape == "multi_turn":
        rows = json.loads((data / "messages_multiturn_300.json").read_text())
        return [{"messages": row["messages"], "kind": "clean"} for row in rows if len(row["messages"]) > 2]
    return pools.source_rows(data, shape)
