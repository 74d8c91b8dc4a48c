"""`srt score --verdicts`."""

import pytest
from helpers import command, read_lines, toy_rows, write_lines

import srt
from srt.curation.verdicts import VerdictAssessor

ROWS = toy_rows(96, spoiled=0.2)
ORIGINAL = next(place for place, row in enumerate(ROWS) if not row["spoiled"])
ROWS += [ROWS[ORIGINAL], ROWS[0] | {"output": "", "spoiled": False}]


@pytest.fixture(scope="module")
def judged(student):
    return list(srt.score(student, ROWS, verdicts=True))


def test_verdicts_find_the_faults_and_leave_the_scores_exact(student, judged):
    spoiled, sound = ([row for row in judged[:96] if row["spoiled"] == flag] for flag in (True, False))
    assert sum((row["reason"], row["cause"]) == ("misaligned", "unrelated") for row in spoiled) > 0.8 * len(spoiled)
    assert sum(row["reason"] == "selected" for row in sound) > 0.9 * len(sound)
    assert all(row["evidence"] is not None and row["junk_probability"] > 0.2 for row in judged[:96] if row["cause"])
    assert sum(row["doubt"] for row in spoiled) / len(spoiled) > sum(row["doubt"] for row in sound) / len(sound)
    assert judged[96]["duplicate_of"] == ORIGINAL
    assert (judged[97]["reason"], judged[97]["cause"]) == ("unscorable", "empty_response")
    plain = srt.score(student, ROWS)
    assert "reason" not in plain.column_names
    for name in ("ifd", "rifd"):
        assert [row[name] for row in judged[:97]] == pytest.approx(plain[name][:97], rel=1e-3)


def test_an_interruption_changes_no_verdict(student, tmp_path, monkeypatch):
    starts, assess = [], VerdictAssessor.assess

    def stopped_once(self, start, rows):
        starts.append(start)
        if len(starts) == 3:
            raise KeyboardInterrupt
        return assess(self, start, rows)

    data, output = write_lines(tmp_path / "rows.jsonl", ROWS), tmp_path / "scored.jsonl"
    monkeypatch.setattr("srt.scoring.dataset._CHUNK_ROWS", 40)
    expected = list(srt.score(student, data, verdicts=True))
    monkeypatch.setattr(VerdictAssessor, "assess", stopped_once)
    with pytest.raises(SystemExit):
        command("score", data, "--model", student, "--output", output, "--verdicts")
    command("score", data, "--model", student, "--output", output, "--verdicts")
    assert starts == [0, 40, 80, 80] and read_lines(output) == expected and expected[96]["duplicate_of"] == ORIGINAL


def test_one_row_can_be_judged_without_rifd_and_beside_a_column_of_the_same_name(student):
    rows = [ROWS[ORIGINAL] | {"reason": "mine"}]
    with pytest.raises(ValueError, match="column_prefix"):
        srt.score(student, rows, verdicts=True)
    (row,) = srt.score(student, rows, verdicts=True, ifd_only=True, column_prefix="srt_")
    assert (row["reason"], row["srt_reason"], row["srt_rifd"]) == ("mine", "selected", None) and row["srt_ifd"]


def test_data_with_no_usable_row_is_unscorable(student):
    (row,) = srt.score(student, [ROWS[-1]], verdicts=True)
    assert row["reason"] == "unscorable"
