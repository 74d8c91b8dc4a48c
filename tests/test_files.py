"""Folders, globs, archives and awkward files."""

import gzip
import json

import pytest
from helpers import write_lines

from srt.data.files import load_data, write_rows
from srt.data.values import as_text


def folder_of(path, *names):
    for name in names:
        write_rows([{"q": "Which file?", "a": name}], path / name)
    return path


@pytest.mark.parametrize(
    "names, read",
    [
        (["chat.jsonl", "how_to_train_a_dog.csv", "more/unit_test_writing.parquet"], 3),
        (["part-2.jsonl", "part-10.jsonl"], 2),
        (["a.parquet", "b.parquet"], 2),
        (["train.jsonl", "test.jsonl", "notes.jsonl"], 1),
        (["farm_train.csv", "farm_dev.csv"], 1),
        (["data/train-00000-of-00002.csv", "data/train-00001-of-00002.csv", "data/test-00000-of-00001.csv"], 2),
    ],
)
def test_a_folder_gives_all_its_files_unless_they_are_splits(tmp_path, names, read):
    assert list(load_data(folder_of(tmp_path, *names, ".hidden/a.csv"))["a"]) == names[:read]


def test_a_split_can_be_chosen(tmp_path):
    folder = folder_of(tmp_path, "train/a.csv", "val/a.csv")
    assert list(load_data(folder, split="validation")["a"]) == ["val/a.csv"]
    with pytest.raises(ValueError, match="train, validation"):
        load_data(folder, split="test")


def test_each_file_is_read_as_it_would_be_alone(tmp_path):
    (tmp_path / "0.csv").write_text("q,a\nagent,007\n")
    (tmp_path / "1.csv.gz").write_bytes(gzip.compress(b"A;Q\nNA;sodium\n"))
    (tmp_path / "2.jsonl.gz").write_bytes(gzip.compress(b'{"q": "price", "a": 1.50}'))
    for source in (tmp_path, tmp_path / "*"):
        assert list(load_data(source)["a"]) == ["007", "NA", "1.50"]
    with pytest.raises(FileNotFoundError):
        load_data(tmp_path / "*.tsv")


@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("a.csv", "Answers, as of May\n\nq;a\nx;1\ny;2\n", ["1", "2"]),
        ("a.csv", "Farm data,,\nid,q,a\n1,x,1\n", ["1"]),
        ("a.csv", 'q,a\nx,1\ny,2,3\nz,"no" more\nw,4\n', ["1", None, None, "4"]),
        ("a.tsv", 'q\ta\nx\t"So it\ny\tgoes\nz\t12"\n', ['"So it', "goes", '12"']),
        ("a.tsv", 'q\ta\nx\t"def f():\n\treturn"\n', ["def f():\n\treturn"]),
        ("a.jsonl", '{\n "q": "x",\n "a": 1\n}\n{\n "q": "y",\n "a": 2\n}\n', ["1", "2"]),
    ],
)
def test_awkward_files(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert list(load_data(tmp_path / name)["a"]) == expected


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".csv"])
@pytest.mark.parametrize(
    "written", [['{"b": 4, "a": 0.3}', '{"a": 2.5, "b": 1.50}'], ["[4]", "[2.5]"], ['{"n": 123456789012345678901234}']]
)
def test_json_answers_stay_as_written(tmp_path, written, suffix):
    (tmp_path / "in.jsonl").write_text("".join(f'{{"q": "x", "a": {each}}}\n' for each in written))
    write_rows(list(load_data(tmp_path / "in.jsonl")), tmp_path / f"out{suffix}")
    assert [as_text(row["a"]) for row in load_data(tmp_path / f"out{suffix}")] == written


@pytest.mark.parametrize("depth, named", [(70, "Row 1"), (5000, "line 2")])
def test_a_row_nested_too_deep_is_named(tmp_path, capsys, depth, named):
    path = tmp_path / "a.jsonl"
    write_lines(path, [{"q": "x", "a": "y"}, {"q": "x", "a": "deep"}, {"q": "x", "a": "z"}])
    path.write_text(path.read_text().replace(json.dumps("deep"), "[" * depth + "]" * depth))
    assert list(load_data(path)["a"]) == ["y", None, "z"] and named in capsys.readouterr().err
