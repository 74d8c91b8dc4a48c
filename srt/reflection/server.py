"""A teacher on an OpenAI-compatible server."""

import os
from collections.abc import Sequence
from threading import Event
from typing import Any
from urllib.parse import urlsplit

import openai

from srt.options import TeacherOptions
from srt.reflection.calls import KEY_VARIABLE, describe_error
from srt.reflection.protocol import ANSWERED, Question, Reply, Verdict

_TIMEOUT = 300.0


class ServerBackend:
    batch_size = 1
    seconds_to_stop = 0.0

    def __init__(self, options: TeacherOptions) -> None:
        self.url, self.model = (options.teacher_base_url or "").rstrip("/"), options.teacher_model or ""
        self.workers, self.max_tokens = options.teacher_concurrency, options.teacher_max_tokens
        self.description = f"{self.model} at {urlsplit(self.url).netloc}"
        # OpenAI's own models have dropped the older name, and other servers don't all know the newer.
        is_openai = urlsplit(self.url).hostname == "api.openai.com"
        self.limit: dict[str, Any] = {"max_completion_tokens" if is_openai else "max_tokens": self.max_tokens}
        key = os.environ.get(KEY_VARIABLE, "").strip() or "none"
        self.client = openai.OpenAI(base_url=self.url, api_key=key, timeout=openai.Timeout(_TIMEOUT, connect=10.0))
        # The SDK fills these from OPENAI_* variables, which are meant for another service.
        self.client.organization = self.client.project = self.client.admin_api_key = None
        self.client._custom_headers = {}

    def check(self) -> None:
        """Fail now if the URL, the key or the model's name is wrong. A busy server is no reason to stop."""
        try:
            self._complete("Say OK.", dict.fromkeys(self.limit, 16))
        except (openai.RateLimitError, openai.InternalServerError):
            return
        except (openai.OpenAIError, ValueError) as error:
            remedy = "Check `teacher_base_url`, which usually ends in /v1, and `teacher_model`."
            if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
                remedy = f"Check the key in {KEY_VARIABLE}."
            raise ConnectionError(f"The teacher {self.description} failed: {describe_error(error)} {remedy}") from None

    def cache_key(self, question: Question) -> list:
        return ["server", self.url, self.model, self.max_tokens, question.text]

    def answer(self, questions: Sequence[Question], stop: Event) -> list[Reply]:
        return [self._complete(question.text, self.limit) for question in questions]

    def _complete(self, text: str, limit: dict[str, Any]) -> Reply:
        completion = self.client.chat.completions.create(
            model=self.model, messages=[{"role": "user", "content": text}], **limit
        )
        if getattr(completion, "choices", None) is None:
            raise ValueError("The reply is not a chat completion.")
        tokens = (completion.usage and completion.usage.total_tokens) or 0
        if not completion.choices:
            return Reply(status=Verdict.EMPTY, tokens=tokens)
        choice = completion.choices[0]
        content = choice.message.content or ""
        faults = {
            Verdict.REFUSED: choice.message.refusal or choice.finish_reason == "content_filter",
            Verdict.CUT_OFF: choice.finish_reason == "length",
            Verdict.EMPTY: not content.strip(),
        }
        return Reply(content, next((fault for fault, applies in faults.items() if applies), ANSWERED), tokens)
