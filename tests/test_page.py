"""The report as a place to review rows, driven in a real browser."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import CHATML, command, log, read_lines, tokenizer, toy_rows, trained, turns, write_lines
from playwright.sync_api import sync_playwright

from srt.reporting.excerpts import Look, excerpt

MARKUP = "</td></script><script>document.title = 'run'</script><img src=x> {{ 7 * 7 }} `code`"
ROWS = [{"instruction": row["instruction"], "output": row["output"]} for row in toy_rows(64, spoiled=0.25)]
ROWS += [{"instruction": MARKUP, "output": "A red fox lives in the barn. " + "So it does. " * 60 + "Früh 🦊."}, ROWS[1]]
OPTIONS = {"learning_rate": 1e-3, "max_length": 512, "rules": [lambda sample: MARKUP if sample.index == 64 else None]}


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("Chromium isn't installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def opened(browser):
    """Opens the report of a run or a file. Any error in the page's script fails the test."""
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))

    def opened(source):
        command("report", source)
        page.goto((source / "curation/report.html" if source.is_dir() else Path(f"{source}.html")).as_uri())
        return page

    yield opened
    assert not errors


@pytest.fixture(scope="module")
def first(student):
    return trained(ROWS, student, **OPTIONS)


def shown(page, attribute="index"):
    return page.locator("#review tbody tr:visible").evaluate_all(f"rows => rows.map(row => row.dataset.{attribute})")


def row(page, index):
    return page.locator(f"tr[data-index='{index}']")


def downloaded(page, path):
    with page.expect_download() as download:
        page.click("text=Download marks")
    download.value.save_as(path)
    return str(path)


def test_the_whole_loop(first, student, opened, tmp_path):
    page = opened(Path(first.args.output_dir))
    page.click("#causes >> text=unrelated")
    unrelated = sorted(each["index"] for each in log(first) if each["cause"] == "unrelated")
    page.select_option("#show", "rejected")
    assert sorted(map(int, shown(page))) == unrelated
    page.click("th >> text=Row")
    page.click("th >> text=Row")
    assert list(map(int, shown(page))) == unrelated[::-1]
    keep, changed_mind = unrelated[:2]
    assert "fits its instruction no better" in row(page, keep).inner_text()
    for index in (keep, changed_mind, changed_mind):
        row(page, index).get_by_role("button", name="Keep").click()

    page.reload()
    page.select_option("#show", "doubtful")
    doubtful = list(map(int, shown(page)))
    assert doubtful and all(each["decision"] == "kept" for each in log(first) if each["index"] in doubtful)
    page.click("text=Drop all")
    assert page.inner_text("#tally") == f"1 to keep, {len(doubtful)} to drop"
    marks = downloaded(page, tmp_path / "overrides.csv")

    second = trained(ROWS, student, overrides_file=marks, **OPTIONS)
    overruled = {each["index"]: each["reason"] for each in log(second) if each["cause"] == "override"}
    assert overruled == {keep: "protected"} | dict.fromkeys(doubtful, "vetoed")
    command("export", first.args.output_dir, "--overrides_file", marks, "--output", tmp_path / "out.jsonl")
    exported = {each["curation_index"] for each in read_lines(tmp_path / "out.jsonl")}
    assert keep in exported and not exported & {changed_mind, *doubtful}
    with pytest.raises(ValueError, match="made on other data"):
        trained(toy_rows(66, seed=1), student, overrides_file=marks)

    page = opened(Path(second.args.output_dir))  # the next round starts from this one's marks
    assert Path(downloaded(page, tmp_path / "again.csv")).read_text() == Path(marks).read_text()


def test_text_stays_text_and_surprising_tokens_are_highlighted(first, opened):
    page = opened(Path(first.args.output_dir))
    assert page.title() != "run" and not page.locator("img[src=x]").count()
    row(page, 64).locator("button.fold").click()
    assert row(page, 64).locator("td").all_inner_texts()[2:4] == list(ROWS[64].values())
    spans = {each["index"]: each["surprising"] for each in log(first) if each.get("surprising")}
    assert all(each["cause"] or each["doubted_for"] for each in log(first) if "surprising" in each)
    assert len(spans) > 8 and "lives" not in json.dumps(log(first))
    for index, own in spans.items():
        highlighted = "".join(row(page, index).locator("mark").all_inner_texts())
        assert highlighted == "".join(ROWS[index]["output"][start:stop] for start, stop in own)
    # What a mismatched answer gets wrong is its colour, its animal and its place.
    marked = [ROWS[index]["output"][start:stop] for index, own in spans.items() for start, stop in own]
    assert sum(text not in ("A", "lives", "in", "the", ".") for text in marked) > 0.9 * len(marked)


def test_offsets_count_from_the_first_answer_of_a_conversation(student):
    rows = [{"messages": turns(*a.values(), *b.values())} for a, b in zip(ROWS[:32], ROWS[32:], strict=False)]
    trainer = trained(rows, student, tokenizer(chat_template=CHATML), learning_rate=0.0)
    answers = ["\n\n".join(message["content"] for message in each["messages"][1::2]) for each in rows]
    spans = [(answers[each["index"]], *span) for each in log(trainer) for span in each.get("surprising", ())]
    assert any(start > text.index("\n") for text, start, _ in spans)
    assert all(text[start:stop].strip() == text[start:stop] != "" for text, start, stop in spans)
    assert all(not (text[stop - 1].isalpha() and text[stop : stop + 1].isalpha()) for text, _, stop in spans)


@pytest.mark.parametrize("name, prefix", [("scored.csv", "srt_"), ("scored.parquet", "")])
def test_verdicts_can_be_reviewed_before_training(student, opened, tmp_path, name, prefix):
    data = write_lines(tmp_path / "rows.jsonl", ROWS)
    command("score", data, "--model", student, "--output", tmp_path / name, "--verdicts", "--column_prefix", prefix)
    page = opened(tmp_path / name)
    assert "Training would keep" in page.inner_text("ul") and "Repeats row 1" in row(page, 65).inner_text()
    page.click("#causes >> text=unrelated")
    page.click("text=Keep all")
    marked = set(map(int, shown(page)))
    trainer = trained(data, curation_mode="off", overrides_file=downloaded(page, tmp_path / "marks.csv"))
    assert len(marked) > 8 and {each["index"] for each in log(trainer) if each["cause"] == "override"} == marked


def test_a_log_of_version_1_is_still_reported(first, tmp_path):
    logs = Path(shutil.copytree(Path(first.args.output_dir, "curation"), tmp_path / "curation"))
    added = {"cause", "evidence", "doubt", "duplicate_of", "doubted_for", "surprising"}
    write_lines(logs / "decisions.jsonl", [{key: each[key] for key in each.keys() - added} for each in log(first)])
    description = json.loads((logs / "run.json").read_text())
    (logs / "run.json").write_text(
        json.dumps({key: description[key] for key in ("run", "options")} | {"format_version": 1})
    )
    command("report", tmp_path)
    assert 'data-cause="misaligned"' in (logs / "report.html").read_text()


def test_a_long_text_keeps_its_ends_and_its_highlights():
    text = "a" * 1000 + "odd" + "b" * 1000
    whole, cut = (excerpt([text], [(1000, 1003)], room) for room in (3000, 500))
    assert "".join(piece.text for piece in whole) == text and sum(len(piece.text) for piece in cut) < 400
    assert [piece.text for piece in cut if piece.look == Look.HIGHLIGHTED] == ["odd"]
