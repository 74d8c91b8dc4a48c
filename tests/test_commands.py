"""`srt score` and the evaluation commands."""

import json
import math

import pytest
import torch
from helpers import (
    PROMPT,
    command,
    lora,
    read_lines,
    run_python,
    saved,
    tiny,
    tokenizer,
    toy_rows,
    trained,
    write_lines,
)
from scripted_server import between
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import srt
from srt.data.files import load_data
from srt.evaluation import answers
from srt.evaluation.judge import interval
from srt.evaluation.perplexity import compare
from srt.models import load_model
from srt.options import ColumnOptions


def test_help_imports_nothing_heavy():
    result = run_python("-X", "importtime", "-m", "srt", "--help")
    assert "perplexity" in result.stdout
    assert not {"torch", "numpy", "datasets"} & set(result.stderr.split())


def test_score_writes_what_the_function_returns(student, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", toy_rows(5))
    command("score", data, "--model", student, "--output", tmp_path / "out.parquet", "--dtype", "float32")
    assert list(load_data(tmp_path / "out.parquet")) == list(srt.score(student, data))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("score rows.jsonl --model m --output rows.jsonl", "overwrite the input"),
        ("score rows.jsonl --model m --output out.txt", "End its name"),
        ("score missing.json --model m --output out.json", "missing.json"),
        ("recycle rows.jsonl --model m --output out.json", "--teacher_model"),
        ("report .", "holds no curated run"),
        ("report rows.jsonl", "no score columns"),
    ],
)
def test_mistakes_get_a_message(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "rows.jsonl", toy_rows(2))
    with pytest.raises(SystemExit, match=message):
        command(*arguments.split())


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setattr("srt.extras.find_spec", lambda _: None)
    with pytest.raises(SystemExit, match=r"selective-reflection-tuning\[report\]"):
        command("report", ".")


def unigram_model(folder, probabilities):
    """A model that gives each token a fixed probability, whatever comes before it."""
    pieces = probabilities | {"</s>": 1 - sum(probabilities.values())}
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], len(pieces) - 1))
    backend.decoder = decoders.Fuse()
    model = tiny("gpt2", vocab_size=len(pieces), tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_(), model.transformer.ln_f.bias.fill_(1 / 64)
        model.lm_head.weight.copy_(torch.tensor(list(pieces.values())).log()[:, None])
    return saved(model, folder, PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))


def test_a_finer_tokenizer_changes_perplexity_but_not_bits_per_byte(tmp_path):
    coarse = unigram_model(tmp_path / "coarse", {"a": 0.4, "b": 0.15, "cc": 0.15})
    fine = unigram_model(tmp_path / "fine", {"a": 0.3, "b": 0.3, "c": math.sqrt(0.1)})  # 0.009 for the text, in both
    fits = dict(compare([coarse, fine], load_data([{"text": "abcc"}]), ColumnOptions(), "auto", None)[0])
    assert (fits[coarse].tokens, round(fits[coarse].perplexity, 1)) == (3, 4.8)
    assert (fits[fine].tokens, round(fits[fine].perplexity, 1)) == (4, 3.2)
    assert fits[fine].bits_per_byte == pytest.approx(fits[coarse].bits_per_byte) == pytest.approx(-math.log2(0.009) / 4)


def test_perplexity_ranks_models(student, untrained, tmp_path, capsys):
    command("perplexity", write_lines(tmp_path / "rows.jsonl", toy_rows(5)), "--model", untrained, "--model", student)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["model", student, untrained]


def test_generate_answers_from_an_adapter_in_its_training_format(student, tmp_path):
    trainer = trained(toy_rows(8), student, peft_config=lora(), output_dir=str(tmp_path / "adapter"))
    trainer.save_model()
    rows = [
        {"instruction": row["instruction"] + " fox" * place, "dataset": "toy"} for place, row in enumerate(toy_rows(3))
    ]
    output = tmp_path / "model_outputs.json"
    command(
        "generate",
        write_lines(tmp_path / "rows.jsonl", rows),
        "--model",
        tmp_path / "adapter",
        "--output",
        output,
        "--max_new_tokens",
        8,
    )
    model, words = load_model(str(tmp_path / "adapter")), tokenizer()
    for row, answer in zip(rows, json.loads(output.read_text()), strict=True):
        prompt = words(PROMPT.format(row["instruction"]), return_tensors="pt")["input_ids"]
        expected = words.decode(
            model.generate(input_ids=prompt, max_new_tokens=8)[0, prompt.shape[1] :], skip_special_tokens=True
        )
        assert answer == row | {"output": expected.strip(), "generator": "adapter"}


def test_generate_writes_mt_bench_turns_and_resumes(student, tmp_path, monkeypatch):
    questions = [
        {"question_id": 81 + place, "turns": [row["instruction"], "say more"]} for place, row in enumerate(toy_rows(3))
    ]
    prompts, generate = [], answers.generate

    def interrupted_once(model, words, batch, *rest):
        prompts.append(words.decode(batch[0]))
        if len(prompts) == 3:
            raise KeyboardInterrupt
        return generate(model, words, batch, *rest)

    monkeypatch.setattr(answers, "generate", interrupted_once)
    data, output = write_lines(tmp_path / "question.jsonl", questions), tmp_path / "answers" / "toy.jsonl"
    arguments = ["generate", data, "--model", student, "--output", output, "--batch_size", 1, "--max_new_tokens", 8]
    with pytest.raises(SystemExit):
        command(*arguments)
    command(*arguments)
    written = read_lines(output)
    assert len(prompts) == 7 and list(output.parent.iterdir()) == [output]
    assert [each["question_id"] for each in written] == [81, 82, 83]
    assert written[0].keys() == {"question_id", "answer_id", "model_id", "choices", "tstamp"}
    first, _ = written[0]["choices"][0]["turns"]
    assert any(first + "</s>\n\n" + PROMPT.format("say more") in prompt for prompt in prompts)


def test_judge_asks_both_ways_and_counts_unreadable_verdicts(server, tmp_path, capsys):
    marks = {
        "win": ("9", "3"),
        "win again": ("8.5", "8"),
        "loss": ("2", "10"),
        "tie": ("5", "5"),
        "biased": ("a", "b"),
        "odd": ("x", "y"),
    }

    def script(prompt):
        first, second = between(prompt, "first_answer"), between(prompt, "second_answer")
        return "Fine.\n**[Marks]** 9/10, 1/10" if first in "ab" else f"Fine.\n[Marks] {first} {second} [End]"

    server.script = script
    a = write_lines(tmp_path / "a.jsonl", [{"instruction": name, "output": each[0]} for name, each in marks.items()])
    b = write_lines(
        tmp_path / "b.jsonl", [{"instruction": name, "output": each[1]} for name, each in reversed(marks.items())]
    )
    for _ in range(2):
        command("judge", a, b, *server.flags, "--output", tmp_path / "outcomes.jsonl")
    assert [each["outcome"] for each in read_lines(tmp_path / "outcomes.jsonl")] == [
        "win",
        "win",
        "loss",
        "tie",
        "tie",
        "unreadable",
    ]
    said = capsys.readouterr()
    assert "score 1.200" in " ".join(said.out.split()) and f"{b}: Reading the columns `instruction`" in said.err
    assert len(server.prompts) == 11  # the tie's two orders are one question


def test_the_interval_narrows_and_is_never_certain():
    assert interval(5, 0, 5)[0] < 1.3
    assert interval(600, 400, 1000) == pytest.approx((1.139, 1.260), abs=2e-3)
