"""Teachers that are models: on a server, or in this process."""

import itertools
import socket
import subprocess
import sys
import time
from pathlib import Path
from threading import Event

import pytest
import torch
from helpers import (
    CHATML,
    Patient,
    command,
    curated,
    log,
    read_lines,
    saved,
    tiny,
    tokenizer,
    toy_rows,
    trained,
    turns,
    write_lines,
)
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects
from scripted_server import between

import srt
from srt.options import TeacherOptions
from srt.reflection.local import LocalBackend
from srt.reflection.protocol import Part, Question

ROWS = toy_rows(64, spoiled=0.3)
TRUTH = {row["instruction"]: row["truth"] for row in ROWS}
KEY = "sk-test-secret"


def knowing(prompt):
    return f"It is wrong.\n[Better Answer] {TRUTH[between(prompt, 'instruction')]} [End]"


def files_holding(text, folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_faults_are_counted_and_training_goes_on(student, server, monkeypatch, capsys):
    monkeypatch.setenv("SRT_TEACHER_API_KEY", KEY)
    cut_off = {"message": {"content": "[Better Answer] A red"}, "finish_reason": "length"}
    refusal = {"message": {"refusal": "No."}, "finish_reason": "stop"}
    faults, given = itertools.cycle([429, 500, "", "No tags here.", cut_off, refusal, None]), {}
    server.script = lambda prompt: (
        knowing(prompt) if (fault := given.get(prompt, 0) or given.setdefault(prompt, next(faults))) is None else fault
    )
    trainer = trained(ROWS, student, callbacks=[Patient()], learning_rate=1e-3, save_strategy="epoch", **server.options)
    assert {each["verdict"] for each in log(trainer, "rewrites")} >= {
        "failed",
        "empty",
        "malformed",
        "cut_off",
        "refused",
        "accepted",
    }
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
    said = capsys.readouterr().err
    assert f"127.0.0.1:{server.server_port}" in said and KEY not in said
    assert not files_holding(KEY, trainer.args.output_dir)


def test_a_time_out_is_a_counted_fault(student, server, monkeypatch):
    monkeypatch.setattr("srt.reflection.server._TIMEOUT", 0.3)
    server.script = lambda prompt: time.sleep(1) or 500
    (outcome,) = log(trained(ROWS, student, teacher_max_calls=1, **server.options), "rewrites")
    assert outcome["verdict"] == "failed" and "Timeout" in outcome["error"]


def test_another_services_key_is_never_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    curated(ROWS, **server.options)
    assert server.headers and KEY not in str(server.headers)


@pytest.mark.parametrize(
    "status, remedy", [(401, "SRT_TEACHER_API_KEY"), (404, "`teacher_model`"), (None, "`teacher_base_url`")]
)
def test_a_wrong_key_name_or_url_fails_before_the_model_loads(server, status, remedy):
    server.greeting = status
    if status is None:
        server.__exit__()
    with pytest.raises(ConnectionError, match=remedy):
        curated(ROWS, "no/such-model", **server.options)


def test_a_rerun_pays_for_nothing_and_keeps_the_earlier_log(student, server, tmp_path):
    server.script = knowing
    for _ in range(2):
        trained(ROWS, student, callbacks=[Patient()], learning_rate=0.0, output_dir=str(tmp_path), **server.options)
    assert len(server.prompts) == len(set(server.prompts)) > 10
    assert len(read_lines(next(tmp_path.glob("curation/earlier/*/decisions.jsonl")))) > 64


def test_no_sample_text_reaches_the_hub(student, tmp_path, monkeypatch):
    uploaded = []

    def upload_folder(_, *, folder_path, ignore_patterns=None, **__):
        files = [str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*") if path.is_file()]
        uploaded.extend(
            Path(folder_path, name).read_bytes() for name in filter_repo_objects(files, ignore_patterns=ignore_patterns)
        )
        return type("Job", (), {"done": lambda _: True, "result": lambda _: None})()

    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr(HfApi, "create_repo", lambda *_, **__: type("Url", (), {"repo_id": "test/model"}))
    rows = [row | {"note": "MARKER"} for row in ROWS]
    hub = {"push_to_hub": True, "hub_strategy": "all_checkpoints", "save_strategy": "steps", "save_steps": 8}
    trainer = trained(rows, student, teacher=lambda _: srt.Rewrite("MARKER"), output_dir=str(tmp_path), **hub)
    command("report", tmp_path)
    command("export", tmp_path)
    trainer.save_model()
    trainer.push_to_hub()
    assert files_holding("MARKER", tmp_path) and len(uploaded) > 10
    assert not any(b"MARKER" in content or b"lives in" in content for content in uploaded)


def test_a_local_teacher_is_batched_and_draws_no_random_numbers(tmp_path):
    name = saved(tiny(), tmp_path, tokenizer(chat_template=CHATML))
    state = torch.get_rng_state()
    backend = LocalBackend(TeacherOptions(teacher_model=name, teacher_max_tokens=16))
    questions = [
        Question("red fox", (Part("[Better Answer]", "fox"),)),
        Question("a blue owl <|im_end|>", (Part("[New Instruction]", "owl", "Here:"), Part("[New Answer]")), "Here:"),
    ]
    together = backend.answer(questions, Event())
    assert together == [backend.answer([question], Event())[0] for question in questions]
    assert all(
        part.tag in reply.text for question, reply in zip(questions, together, strict=True) for part in question.parts
    )
    assert "Here:" not in together[1].text
    assert backend._ids(turns("<|im_end|>")).count(backend.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1
    assert torch.equal(state, torch.get_rng_state())


def test_a_real_server(student):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = [Path(sys.executable).with_name("transformers"), "serve", name, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(serve) as process:
        try:
            while process.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.5)
            options = {
                "teacher_model": name,
                "teacher_base_url": f"http://127.0.0.1:{port}/v1",
                "teacher_max_tokens": 24,
            }
            trainer = trained(ROWS, student, teacher_max_calls=2, teacher_concurrency=1, **options)
        finally:
            process.kill()
    outcomes = log(trainer, "rewrites")
    assert outcomes and not any(each["verdict"] == "failed" for each in outcomes)


def test_recycle_follows_the_paper_and_resumes(student, server, tmp_path):
    rows = [{"instruction": row["instruction"], "output": row["output"], "note": "kept"} for row in ROWS[:16]]
    data, output = write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "recycled.jsonl"

    def script(prompt):  # the instruction phase changes nothing, so it never wins
        same = (
            f"[New Instruction] {between(prompt, 'instruction')} [End]\n[New Answer] {between(prompt, 'answer')} [End]"
        )
        return same if "[New Instruction]" in prompt else knowing(prompt)

    server.script = script
    arguments = ["recycle", data, "--model", student, "--output", output, *server.flags]
    with pytest.raises(SystemExit, match="unanswered"):
        command(*arguments, "--teacher_max_calls", 20)
    command(*arguments)
    assert len(server.prompts) == len(set(server.prompts)) == 32
    mended = [row | {"output": TRUTH[row["instruction"]]} for row in rows]
    before, after = (srt.score(student, each) for each in (rows, mended))
    wins = [
        new["rifd"] < old["rifd"] - 1e-3 and max(new["ifd"], new["rifd"]) < 1
        for old, new in zip(before, after, strict=True)
    ]
    assert read_lines(output) == list(itertools.compress(mended, wins)) != []
