"""Calls to a teacher on a server: what is sent, what is paid for, and what outlasts an outage or a release."""

import json
import sqlite3
import time
from dataclasses import replace
from email.utils import formatdate
from itertools import pairwise

import pytest
from helpers import turns
from scripted_server import HttpError, between

from srt import Prompts, Request, Rewrite
from srt.data.messages import read_turns
from srt.digest import digest
from srt.options import TeacherOptions
from srt.reflection.chat import ChatBackend
from srt.reflection.function import FunctionBackend
from srt.reflection.keys import key_variable_for
from srt.reflection.protocol import Phase, Reply, Verdict
from srt.reflection.store import Store
from srt.reflection.teacher import Teacher

KEY = "sk-test-secret"
GOOD_REPLY = "[Verdict] weak\n[Better Answer] An apple. [End]"
NO_QUOTA = HttpError(429, {"code": "insufficient_quota"})


def request(number=0, **changes):
    asked = f"Name fruit {number}."
    plain = Request(asked, "A brick.", turns(asked, "A brick."), {}, number, "misaligned", 1.0, 1.0, Phase.RESPONSE)
    return replace(plain, **changes)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("srt.reflection.pacing._FIRST_PAUSE", 0.02)
    monkeypatch.setattr("srt.reflection.pacing._LONGEST_PAUSE", 0.1)


@pytest.fixture
def connect(server, tmp_path):
    """Gives a teacher and its calls. They all share a cache and a budget, as a run and its resumes do."""
    opened, server.script = [], lambda _: GOOD_REPLY

    def connect(own=None, **options):
        teacher = Teacher(TeacherOptions(**({} if own else server.options) | options), own)
        teacher.options.check_teacher()
        opened.append(teacher.open(tmp_path / "teacher.sqlite", "run"))
        return teacher, opened[-1]

    yield connect
    for calls in opened:
        calls.close()


def ask(teacher, calls, requests):
    replies = dict(calls.answer_all([teacher.question(each) for each in requests]))
    return [teacher.read(replies[place], each) for place, each in enumerate(requests)]


def ask_about(count, teacher, calls):
    return ask(teacher, calls, [request(number) for number in range(count)])


def failing_for(seconds, error):
    ends = time.monotonic() + seconds
    return lambda _: error if time.monotonic() < ends else GOOD_REPLY


@pytest.mark.parametrize("status", [500, 503, 429, 404])
def test_an_outage_costs_no_budget_and_loses_no_row(connect, server, status):
    teacher, calls = connect(teacher_max_calls=30)
    server.script = failing_for(0.4, status)
    assert ask_about(30, teacher, calls) == [Rewrite("An apple.")] * 30
    assert calls.reading() == {"calls": 30, "tokens": 300, "input_tokens": 210, "output_tokens": 90, "budget_left": 0}
    assert len(server.prompts) < 120  # it paused


def test_a_function_can_report_an_outage(connect):
    ends = time.monotonic() + 0.2

    def function(_):
        if time.monotonic() < ends:
            raise ConnectionError("down")
        return Rewrite("An apple.", corrects=True)

    teacher, calls = connect(function, teacher_max_calls=20)
    assert ask_about(20, teacher, calls) == [Rewrite("An apple.", corrects=True)] * 20


@pytest.mark.parametrize("error", [401, 402, NO_QUOTA, 500, HttpError(429, headers={"Retry-After": "0.4"})])
def test_a_teacher_that_is_down_says_why_and_can_come_back(connect, server, monkeypatch, error):
    monkeypatch.setenv("SRT_TEACHER_API_KEY", KEY)
    monkeypatch.setattr("srt.reflection.pacing._PATIENCE", 0.2)
    teacher, calls = connect()
    server.script = lambda _: error
    for number in range(12):
        calls.submit(number, teacher.question(request(number)))
    assert calls.collect(wait=True, timeout=10) == [] and calls.is_down
    assert "Scripted" in calls.down_because and KEY not in calls.down_because
    server.script, arrivals = lambda _: GOOD_REPLY, []
    while len(arrivals) < 12:
        arrivals += calls.collect(wait=True, timeout=0.1)
    assert {reply.status for _, reply in arrivals} == {Verdict.ANSWERED}
    assert not calls.is_down and calls.reading()["calls"] == 12


def test_a_server_that_has_gone_costs_nothing(connect, server, monkeypatch):
    monkeypatch.setattr("srt.reflection.pacing._PATIENCE", 0.1)
    teacher, calls = connect()
    server.__exit__()
    with pytest.raises(ConnectionError, match=r"is down.*`teacher_base_url`"):
        ask_about(20, teacher, calls)
    calls.close(wait=5)
    assert calls.reading()["calls"] == 0


def test_a_function_that_always_fails_is_down_before_the_budget_is_spent(connect):
    teacher, calls = connect(lambda _: 1 / 0)
    with pytest.raises(ConnectionError, match="ZeroDivisionError"):
        ask_about(200, teacher, calls)
    assert calls.reading()["calls"] < 40


@pytest.mark.parametrize("header", ["retry-after-ms", "Retry-After", "date"])
def test_retry_after_holds_back_every_call(connect, server, header):
    teacher, calls = connect(teacher_concurrency=1)
    earliest, times = int(time.time()) + 1 if header == "date" else time.time() + 0.3, []
    headers = {"date": {"Retry-After": formatdate(earliest, usegmt=True)}}.get(header)
    error = HttpError(429, headers=headers or {header: "300" if header.endswith("ms") else "0.3"})
    server.script = lambda _: times.append(time.time()) or (error if len(times) == 1 else GOOD_REPLY)
    assert ask_about(3, teacher, calls) == [Rewrite("An apple.")] * 3
    assert times[1] >= earliest - 0.01


@pytest.mark.parametrize(
    "status, count, verdict",
    [
        (500, 20, Verdict.FAILED),
        (400, 20, Verdict.FAILED),
        (429, 20, Verdict.UNREACHABLE),
        (500, 1, Verdict.UNREACHABLE),
    ],
)
def test_a_row_that_always_fails_holds_up_no_other(connect, server, status, count, verdict):
    teacher, calls = connect(teacher_concurrency=1)
    server.script = lambda prompt: status if between(prompt, "instruction") == "Name fruit 0." else GOOD_REPLY
    assert ask_about(count, teacher, calls) == [verdict] + [Rewrite("An apple.")] * (count - 1)
    assert calls.reading()["calls"] == count - 1 and not calls.is_down


def test_collect_waits_no_longer_than_it_is_told_to(connect):
    _, calls = connect(lambda _: time.sleep(0.3))
    calls.submit("ticket", request())
    assert calls.collect(wait=True, timeout=0.01) == []
    assert [ticket for ticket, _ in calls.collect(wait=True)] == ["ticket"]


def test_the_rate_is_capped(connect):
    times = []
    ask_about(5, *connect(lambda _: times.append(time.monotonic()), teacher_calls_per_minute=600))
    assert min(later - earlier for earlier, later in pairwise(times)) > 0.02 and times[-1] - times[0] > 0.3


def test_a_spent_quota_stops_at_start_up_and_a_busy_server_does_not(connect, server):
    server.greeting = NO_QUOTA
    with pytest.raises(ConnectionError, match="Add credit"):
        connect()
    server.greeting = 429
    teacher, calls = connect()
    server.greeting = "OK"
    assert ask_about(1, teacher, calls) == [Rewrite("An apple.")]


@pytest.mark.parametrize(
    "choice, verdict, is_stored",
    [
        ({"message": {"content": GOOD_REPLY}, "finish_reason": "length"}, Verdict.CUT_OFF, True),
        ({"message": {"content": GOOD_REPLY}, "finish_reason": "abort"}, Verdict.FAILED, False),
        ({"message": {"content": GOOD_REPLY}, "finish_reason": None}, Verdict.FAILED, False),
        ({"finish_reason": "content_filter: RECITATION"}, Verdict.REFUSED, True),
        (HttpError(400, {"code": "content_filter"}), Verdict.REFUSED, True),
        ({"message": {"content": None}, "finish_reason": "stop"}, Verdict.EMPTY, False),
        (" \n", Verdict.EMPTY, False),
    ],
)
def test_only_a_whole_reply_is_read_and_only_a_lasting_fault_is_stored(connect, server, choice, verdict, is_stored):
    teacher, calls = connect()
    server.script = lambda _: choice
    assert ask_about(1, teacher, calls) == [verdict]
    server.script = lambda _: GOOD_REPLY
    assert ask_about(1, teacher, calls) == [verdict if is_stored else Rewrite("An apple.")]


def test_a_reasoning_model_is_asked_in_its_own_terms(connect, server):
    def intercept(body):
        if "max_tokens" in body:
            return HttpError(400, {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."})
        if "fruit 0" not in str(body):  # the greeting too is spent on reasoning
            return HttpError(400, {"message": "Could not finish because max_tokens or model output limit was reached."})
        return None

    server.intercept = intercept
    assert ask_about(2, *connect()) == [Rewrite("An apple."), Verdict.CUT_OFF]
    assert server.requests[-1]["max_completion_tokens"] == 1024


def test_settings_are_sent_and_tell_stored_replies_apart(connect, server):
    settings = {"temperature": 0.2, "reasoning_effort": "low", "extra_body": {"top_k": 5}}
    for given in (None, settings, json.dumps(settings)):
        ask_about(1, *connect(teacher_request=given))
    assert len(server.prompts) == 2
    assert server.requests[-1].items() >= {"temperature": 0.2, "reasoning_effort": "low", "top_k": 5}.items()
    server.intercept = lambda body: 400 if "temperature" in body else None
    with pytest.raises(ConnectionError, match="`teacher_request`"):
        connect(teacher_request=settings)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"teacher_request": {"extra_headers": {"x": KEY}}}, "is logged"),
        ({"teacher_request": {"extra_body": {"provider": {"api_key": KEY}}}}, "is logged"),
        ({"teacher_request": f"temperature={KEY}"}, "JSON object"),
        ({"teacher_request": "[1]"}, "JSON object"),
        ({"teacher_request": {"max_tokens": 5}}, "`teacher_max_tokens`"),
        ({"teacher_request": {"top_p": 1}, "teacher_base_url": None}, "for a server"),
        ({"teacher_device": "cpu"}, "for a local teacher"),
        ({"teacher_quantization": "3bit"}, "4bit"),
    ],
)
def test_bad_settings_are_refused(connect, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        connect(**options)
    assert KEY not in str(caught.value)


def test_openais_key_and_headers_are_for_openai_alone(connect, server, monkeypatch):
    monkeypatch.delenv("SRT_TEACHER_API_KEY", raising=False)
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nauthorization: {KEY}")
    ask_about(1, *connect())
    assert KEY not in str(server.headers)

    own = ["https://api.openai.com/v1", "https://eu.api.openai.com/v1"]
    others = ["http://api.openai.com/v1", "https://api.openai.com.example/v1", "https://example/api.openai.com"]
    assert [url for url in own + others if key_variable_for(url) == "OPENAI_API_KEY"] == own
    monkeypatch.setenv("SRT_TEACHER_API_KEY", "ours")
    assert key_variable_for(own[0]) == "SRT_TEACHER_API_KEY"


def test_a_schema_is_used_only_where_the_server_enforces_it(connect, server):
    def enforcing(body):
        fields = {"reply": "OK", "verdict": "wrong", "user_question": "Name two.", "assistant_reply": "A fig."}
        return json.dumps(fields) if "response_format" in body else None

    requests = [request(), request(phase=Phase.INSTRUCTION)]
    server.intercept = enforcing
    assert ask(*connect(), requests) == [Rewrite("A fig.", corrects=True), Rewrite("A fig.", "Name two.")]
    server.intercept = lambda body: 400 if "response_format" in body else None
    assert ask(*connect(), [request(1)]) == [Rewrite("An apple.")]


def test_the_estimate_counts_what_the_budget_allows(connect, server, capsys):
    teacher, calls = connect(teacher_max_calls=10, teacher_max_tokens=100)
    question = teacher.question(request())
    calls.announce([question], 50)
    expected = f"10 calls, with about {len(question.text) // 4 * 10:,} input tokens and at most 1,000 output tokens"
    assert expected in capsys.readouterr().err and not server.prompts


def test_a_back_end_is_one_class(connect):
    class Parrot(ChatBackend):
        def answer(self, questions, stop):
            return [Reply(GOOD_REPLY) for _ in questions]

    assert ask_about(2, *connect(Parrot("a parrot", ["parrot"], max_tokens=16))) == [Rewrite("An apple.")] * 2


# The keys are those that release 0.1.0 gave to `request()` in each phase, for a server and for a function.
FORMAT_1 = """
CREATE TABLE replies (key TEXT PRIMARY KEY, text TEXT, status TEXT, tokens INTEGER);
CREATE TABLE spending (run TEXT PRIMARY KEY, calls INTEGER, tokens INTEGER);
CREATE TABLE jobs (run TEXT, number INTEGER, job TEXT, PRIMARY KEY (run, number));
INSERT INTO replies VALUES
    ('2575316a7582718bbc8d13c17854b726', '"[Better Answer] A fig. [End]"', 'answered', 10),
    ('91799a4058e98a109bec1b2d800a81a2', '"[New Instruction] Name two. [End] [New Answer] Figs."', 'answered', 10),
    ('de124db5816db864edb8f37d838ce75c', '"{\\"response\\": \\"A lime.\\", \\"instruction\\": null}"', 'answered', 0),
    ('nothing', '""', 'empty', 10);
INSERT INTO spending VALUES ('run', 4, 30);
INSERT INTO jobs VALUES ('run', 0, '{"index": 7}');
PRAGMA user_version=1;
"""


def test_a_released_cache_opens_whole_and_nothing_is_paid_for_again(connect, tmp_path):
    class Spent(ChatBackend):
        answer = None

    sqlite3.connect(tmp_path / "teacher.sqlite").executescript(FORMAT_1).connection.close()
    teacher, calls = connect(Spent("", ["server", "http://127.0.0.1:1/v1", "old", 1024], 1024), teacher_max_calls=4)
    requests = [request(), request(reason="suspect"), request(phase=Phase.INSTRUCTION)]
    assert ask(teacher, calls, requests) == [Rewrite("A fig."), Rewrite("A fig."), Rewrite("Figs.", "Name two.")]
    assert calls.has_room(teacher.question(request()), is_urgent=True)
    assert ask_about(1, *connect(lambda _: None)) == [Rewrite("A lime.")]
    assert calls.store.spending() == (4, 30) and calls.store.jobs() == [{"index": 7}]
    assert calls.store.reply("nothing") is None


def test_a_conversation_is_found_as_the_release_read_it():
    call = {"function": {"name": "look", "arguments": "{}"}}
    written = [
        {"content": "Hi.", "role": "user"},
        {"role": "assistant", "tool_calls": [call]},
        {"content": "Figs.", "role": "tool"},
        {"content": "A brick.", "role": "assistant"},
    ]
    asked = request(instruction="Hi.", messages=read_turns(written), row={"messages": written})
    assert "da4db1c1e7e2a6c97e90a88c1b7a715f" in map(digest, FunctionBackend(len, 1, "run").cache_keys(asked))
    assert digest([Prompts().question(asked).former_text]) == "427071ba8b2371db28229f7dfd6341bb"


def test_the_servers_keys_are_as_released(connect, server):
    _, calls = connect()
    assert calls.backend.identity == ["server", server.options["teacher_base_url"], "scripted", 1024]


def test_a_newer_cache_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "new.sqlite").execute("PRAGMA user_version=99").connection.close()
    with pytest.raises(ValueError, match="newer srt"):
        Store(tmp_path / "new.sqlite", "run")
