"""Teachers that are models: on a server, or in this process."""

import itertools
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from threading import Event

import pytest
import torch
from accelerate.utils.deepspeed import HfDeepSpeedConfig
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
from llama_server import llama_server
from scripted_server import between
from test_calls import ask
from test_calls import request as fruit_request
from transformers.integrations import deepspeed

import srt
from srt.models import generate
from srt.options import TeacherOptions
from srt.reflection.generation import generate_shrinking
from srt.reflection.local import LocalBackend
from srt.reflection.protocol import Part, Question
from srt.reflection.teacher import Teacher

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


@pytest.mark.parametrize(
    "kind, shape",
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 4}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_a_row_that_has_ended_is_computed_no_further(kind, shape):
    model, words, rows_computed = tiny(kind, initializer_range=0.3, **shape).eval(), tokenizer(), []
    prompts, limits = [[5, 6, 7, 8, 9], [10, 11], [12, 13, 14]], [2, 9, 5]
    alone = [generate(model, words, [prompt], limit)[0] for prompt, limit in zip(prompts, limits, strict=True)]
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows_computed.append(len(ids[0])))
    assert generate_shrinking(model, words, prompts, limits, lambda _: False) == alone
    assert sum(rows_computed) == sum(limits)


def test_a_local_teacher_takes_a_device_and_4_bits(tmp_path):
    name = saved(tiny(), tmp_path, tokenizer(chat_template=CHATML))
    options = TeacherOptions(name, teacher_max_tokens=16, teacher_device="cpu", teacher_quantization="4bit")
    backend = LocalBackend(options)
    assert backend.model.is_loaded_in_4bit and backend.model.device.type == "cpu"
    assert backend.identity != LocalBackend(TeacherOptions(name, teacher_max_tokens=16)).identity == ["local", name, 16]
    (reply,) = backend.answer([Question("red fox", (Part("[Better Answer]", "fox"),))], Event())
    assert reply.tokens == reply.input_tokens + reply.output_tokens > reply.input_tokens > 0


def test_a_local_teacher_enters_no_collective_under_zero3(tmp_path, monkeypatch, request):
    """DeepSpeed isn't needed: transformers decides to shard, and to wait for other ranks, from this one setting."""
    name = saved(tiny(), tmp_path, tokenizer(chat_template=CHATML))
    deepspeed.set_hf_deepspeed_config(settings := HfDeepSpeedConfig({"zero_optimization": {"stage": 3}}))
    request.addfinalizer(deepspeed.unset_hf_deepspeed_config)
    backend = LocalBackend(TeacherOptions(name, teacher_max_tokens=16))
    assert deepspeed.is_deepspeed_zero3_enabled() and deepspeed.deepspeed_config() is settings.config
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    assert backend.answer([Question("red fox", (Part("[Better Answer]", "fox"),))], Event())[0].tokens


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server isn't on PATH")
def test_llama_cpp_holds_a_small_model_to_the_layout(tmp_path):
    from gguf_file import write_gguf

    write_gguf("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model.gguf")
    with llama_server(tmp_path / "model.gguf") as url:
        teacher = Teacher(TeacherOptions("small", url, teacher_max_tokens=256, teacher_request={"temperature": 0}))
        with teacher.open(tmp_path / "teacher.sqlite", "run") as calls:
            read = ask(teacher, calls, [fruit_request(instruction="What is the capital of France?")])
    assert isinstance(read[0], srt.Rewrite)
    assert calls.reading()["input_tokens"] > calls.reading()["output_tokens"] > 0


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


def recycled(student, server, tmp_path, rows):
    data, output = write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "recycled.jsonl"
    command("recycle", data, "--model", student, "--output", output, *server.flags)
    return read_lines(output)


@pytest.mark.parametrize(
    "reply, outcome, remedy",
    [
        ({"message": {"content": "[Better Answer] A"}, "finish_reason": "length"}, "cut_off", "--teacher_max_tokens"),
        ("No tags here.", "malformed", "another teacher"),
        ("", "empty", "Run the same command again"),
    ],
)
def test_recycle_names_unusable_replies_and_fails(student, server, tmp_path, capsys, reply, outcome, remedy):
    server.script = lambda _: reply
    with pytest.raises(SystemExit, match=remedy):
        recycled(student, server, tmp_path, toy_rows(3))
    said = capsys.readouterr().err
    assert f"recycled.jsonl: 3 {outcome}." in said and "Expect up to 6 calls, with about" in said


def test_recycle_takes_corrections_and_fills_empty_answers(student, server, tmp_path):
    right = toy_rows(4)
    longer = {row["instruction"]: row["output"].partition(".")[0] + ". It is happy. It is happy." for row in right}
    server.script = lambda prompt: f"[Verdict] wrong [Better Answer] {longer[between(prompt, 'instruction')]} [End]"
    kept_rows = recycled(student, server, tmp_path, [right[0] | {"output": ""}, *right[1:]])
    assert kept_rows == [{"instruction": asked, "output": answer} for asked, answer in longer.items()]


def test_recycle_spares_a_file_that_it_did_not_write(student, server, tmp_path):
    write_lines(tmp_path / "recycled.jsonl", toy_rows(1))
    with pytest.raises(SystemExit, match="--overwrite"):
        recycled(student, server, tmp_path, toy_rows(3))
    assert not server.requests
