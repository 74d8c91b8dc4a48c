"""A teacher on an OpenAI-compatible server."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from threading import Event, Lock
from urllib.parse import urlsplit

import openai
from openai.types.chat import ChatCompletion

from srt.console import say
from srt.options import TeacherOptions
from srt.reflection.chat import ChatBackend
from srt.reflection.keys import describe_error, is_openai, key_in, key_variable_for
from srt.reflection.protocol import Part, Question, Reply, Unavailable, Verdict
from srt.reflection.structured import as_tagged, fields_in, response_format

_TIMEOUT = 300.0
_GREETING = "Say OK."
_GREETING_PARTS = (Part("[Reply]", choices=("OK",), field="reply"),)
_PLAIN_HEADERS = ("accept", "authorization", "content-type", "user-agent")
_WHOLE = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")
_FINISH_FAULTS = {
    Verdict.CUT_OFF: ("length", "max_tokens", "model_length"),
    Verdict.REFUSED: ("content_filter", "refusal", "safety", "recitation"),
}


class ServerBackend(ChatBackend):
    def __init__(self, options: TeacherOptions) -> None:
        url, self.model = (options.teacher_base_url or "").rstrip("/"), options.teacher_model or ""
        self.settings = options.request_settings()
        identity: list[object] = ["server", url, self.model, options.teacher_max_tokens]
        identity += [json.dumps(self.settings, sort_keys=True)] if self.settings else []
        description = f"{self.model} at {urlsplit(url).netloc}"
        super().__init__(description, identity, options.teacher_max_tokens, workers=options.teacher_concurrency)

        self.key_variable = key_variable_for(url)
        key = key_in(self.key_variable) or "none"
        self.client = openai.OpenAI(
            base_url=url,
            api_key=key,
            default_headers={"Authorization": f"Bearer {key}"},
            timeout=openai.Timeout(_TIMEOUT, connect=10.0),
            max_retries=0,  # the dispatcher pauses all threads at once, and keeps the budget and the rate
        )
        # The SDK adds headers from OPENAI_* variables, which are meant for OpenAI alone.
        added = [name for name in self.client.default_headers if name.lower() not in _PLAIN_HEADERS]
        self._withheld = {} if is_openai(url) else dict.fromkeys(added, openai.omit)
        self._limit_name = "max_tokens"
        self._keeps_schemas: bool | None = None  # unknown until the server has been greeted
        self._greeting_lock = Lock()

    def check(self) -> None:
        """Fail now if the URL, key, name, settings or quota are wrong. A busy server is no reason to stop."""
        try:
            self._greet()
        except (openai.OpenAIError, ValueError) as error:
            is_busy = isinstance(error, openai.RateLimitError | openai.InternalServerError)
            if not is_busy or _is_out_of_quota(error):
                raise ConnectionError(f"The teacher {self.description} failed: {self._explained(error)}") from None
            say(f"The teacher {self.description} is busy, and will be tried again. {describe_error(error)}")

    def answer(self, questions: Sequence[Question], stop: Event) -> list[Reply]:
        (question,) = questions
        try:
            self._greet()
            if self._keeps_schemas and question.text_for_json:
                return [as_tagged(self._complete(question.text_for_json, question.parts), question.parts)]
            return [self._complete(question.text)]
        except openai.APIConnectionError as error:
            if "ReadTimeout" in type(error.__cause__).__name__:  # the server may well have done the work, and billed it
                raise
            raise Unavailable(self._explained(error)) from None
        except openai.APIStatusError as error:
            return [self._rejected(error)]

    def _greet(self) -> None:
        """Learn, once, what the server calls its limit on tokens and whether it enforces a JSON schema."""
        with self._greeting_lock:
            if self._keeps_schemas is not None:
                return
            try:
                self._complete(_GREETING)
            except openai.BadRequestError as error:
                # Reasoning models on OpenAI and Azure have dropped the older name, and others don't know the newer.
                if "max_completion_tokens" not in error.message:
                    raise
                self._limit_name = "max_completion_tokens"
                self._complete(_GREETING)
            try:  # the greeting doesn't ask for JSON, so only a server that enforces the schema can send it
                self._keeps_schemas = bool(fields_in(self._complete(_GREETING, _GREETING_PARTS), _GREETING_PARTS))
            except openai.RateLimitError:
                raise
            except openai.APIStatusError:
                self._keeps_schemas = False

    def _complete(self, text: str, parts: Sequence[Part] = ()) -> Reply:
        body: dict[str, object] = {self._limit_name: self.max_tokens}
        if parts:
            body["response_format"] = response_format(parts, self.max_tokens)
        try:
            completion = self.client.chat.completions.create(
                model=self.model,
                messages=[{"role": "user", "content": text.encode(errors="replace").decode()}],
                extra_body=body | self.settings,
                extra_headers=self._withheld,
            )
        except openai.BadRequestError as error:
            if "output limit was reached" in error.message:  # a reasoning model has spent it all on reasoning
                return Reply(status=Verdict.CUT_OFF)
            raise
        if getattr(completion, "choices", None) is None:
            raise ValueError("The reply is not a chat completion.")
        return _with_usage(_first_choice(completion), completion)

    def _rejected(self, error: openai.APIStatusError) -> Reply:
        """The reply to a question that the server will never take. Any other error is raised as `Unavailable`."""
        if error.code == "content_filter":
            return Reply(status=Verdict.REFUSED, is_charged=False)
        is_final = error.status_code == 401 or _is_out_of_quota(error)
        if error.status_code in (400, 413, 422) and not is_final:
            return Reply(describe_error(error), Verdict.FAILED, is_charged=False)
        is_about_the_server = is_final or error.status_code in (404, 429, 503)
        raise Unavailable(
            self._explained(error), _retry_after(error.response.headers), is_final, not is_about_the_server
        ) from None

    def _explained(self, error: Exception) -> str:
        if _is_out_of_quota(error):
            remedy = "Add credit to the account, or raise its limit."
        elif isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            remedy = f"Check the key in {self.key_variable}."
        elif isinstance(error, openai.BadRequestError | openai.UnprocessableEntityError):
            remedy = "Check that `teacher_model` takes your `teacher_request` and `teacher_max_tokens`."
        elif isinstance(error, openai.RateLimitError):
            remedy = "`teacher_calls_per_minute` caps the rate."
        elif isinstance(error, openai.InternalServerError):
            remedy = "See the server's log."
        else:
            remedy = "Check `teacher_base_url`, which usually ends in /v1, and `teacher_model`."
        return f"{describe_error(error)} {remedy}"


def _first_choice(completion: ChatCompletion) -> Reply:
    if not completion.choices:
        return Reply(status=Verdict.EMPTY)
    choice = completion.choices[0]
    # The SDK doesn't validate replies, and servers do leave out the message or send its text in pieces.
    content = getattr(choice.message, "content", None) or ""
    if isinstance(content, list):
        content = "".join(piece["text"] for piece in content if piece.get("type") == "text")
    finish = str(choice.finish_reason).lower()
    if getattr(choice.message, "refusal", None):
        return Reply(content, Verdict.REFUSED)
    if finish in _WHOLE:
        return Reply(content, Verdict.ANSWERED if content.strip() else Verdict.EMPTY)
    for fault, reasons in _FINISH_FAULTS.items():
        if finish.startswith(reasons):
            return Reply(content, fault)
    return Reply(f"The reply may not be whole: its finish_reason is {choice.finish_reason!r}.", Verdict.FAILED)


def _with_usage(reply: Reply, completion: ChatCompletion) -> Reply:
    read, written, total = (
        getattr(completion.usage, f"{name}_tokens", None) or 0 for name in ("prompt", "completion", "total")
    )
    return replace(reply, tokens=total or read + written, input_tokens=read, output_tokens=written)


def _is_out_of_quota(error: Exception) -> bool:
    return isinstance(error, openai.APIStatusError) and (
        error.status_code == 402 or "insufficient_quota" in (error.code, error.type)
    )


def _retry_after(headers: Mapping[str, str]) -> float:
    """In seconds. The header may hold those or a date, and OpenAI and Azure send a finer one beside it."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return 0.0
