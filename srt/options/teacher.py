"""Which teacher to ask, and how."""

import json
import re
from dataclasses import dataclass, field

from srt.options.base import Options, option

_LEAST = {"teacher_max_calls": 0, "teacher_max_tokens": 1, "teacher_concurrency": 1, "teacher_calls_per_minute": 0}
_OURS_TO_SET = ("model", "messages", "stream", "n", "max_tokens", "max_completion_tokens")
# A JSON key, at any depth, that names a credential or a place for one.
_SECRET_NAME = re.compile(
    r'"([\w-]*(?:(?:api|access)[_-]?key|secret|password|credentials|authorization|headers|(?:auth|access|api|session)[_-]token)'
    r'[\w-]*|token|key|extra_query)":',
    re.IGNORECASE,
)


@dataclass
class TeacherOptions(Options):
    teacher_model: str | None = option(None, "A transformers model to run here, or a model at `teacher_base_url`.")
    teacher_base_url: str | None = option(None, "An OpenAI-compatible server. Its key comes from SRT_TEACHER_API_KEY.")
    teacher_max_calls: int = option(1000, "The most teacher calls to make, over all ranks and resumes.")
    teacher_max_tokens: int = option(1024, "The longest reply to ask for, with any reasoning.")
    teacher_concurrency: int = option(8, "Calls in flight at once, or a local teacher's batch size.")
    teacher_cache: str | None = option(None, "The SQLite file of replies. Runs that name the same file share them.")
    teacher_calls_per_minute: int = option(0, "A cap on the rate of calls. 0 is no cap.")
    teacher_request: dict | str | None = field(
        default=None, metadata={"help": 'JSON to add to each request, such as {"temperature": 0.2}.'}
    )
    teacher_device: str | None = option(None, "Where a local teacher runs, such as cuda:1. By default, the best one.")
    teacher_quantization: str | None = option(None, "4bit loads a local teacher in a quarter of the memory.")

    def check_teacher(self) -> None:
        if self.teacher_base_url and not self.teacher_model:
            raise ValueError("`teacher_base_url` needs `teacher_model`: the model's name on that server.")
        if "@" in (self.teacher_base_url or "") or "?" in (self.teacher_base_url or ""):
            raise ValueError(
                "`teacher_base_url` is logged, so it can't hold a login or query. Use SRT_TEACHER_API_KEY."
            )
        for name, least in _LEAST.items():
            if not isinstance(getattr(self, name), int) or getattr(self, name) < least:
                raise ValueError(f"`{name}` must be a whole number, {least} or more, not {getattr(self, name)!r}.")
        if self.teacher_quantization not in (None, "4bit"):
            raise ValueError(f"`teacher_quantization` must be '4bit' or None, not {self.teacher_quantization!r}.")
        if self.teacher_base_url and (self.teacher_device or self.teacher_quantization):
            raise ValueError("`teacher_device` and `teacher_quantization` are for a local teacher, not a server's.")
        if self.request_settings() and self.teacher_model and not self.teacher_base_url:
            raise ValueError("`teacher_request` is for a server. Set `teacher_base_url`, or leave it out.")

    def request_settings(self) -> dict[str, object]:
        """`teacher_request`, as the fields that it adds to a request's body."""
        given = self.teacher_request or {}
        try:
            fields = json.loads(given if isinstance(given, str) else json.dumps(given))
            extra = fields.pop("extra_body", None) or {}
            fields = {**fields, **extra}
        except (ValueError, TypeError, AttributeError):
            raise ValueError('`teacher_request` must be a JSON object, such as {"temperature": 0.2}.') from None
        if secret := _SECRET_NAME.search(json.dumps(fields)):
            raise ValueError(f"`teacher_request` is logged, so it can't hold `{secret[1]}`. Use SRT_TEACHER_API_KEY.")
        if ours := [name for name in _OURS_TO_SET if name in fields]:
            raise ValueError(f"`teacher_request` can't set `{ours[0]}`. See `teacher_model` and `teacher_max_tokens`.")
        return fields
