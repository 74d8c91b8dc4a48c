"""A teacher of any kind, behind one interface: rows in, samples to judge out."""

import json
from dataclasses import replace
from pathlib import Path

from srt.console import say
from srt.data.encoding import Encoder
from srt.data.forms import last_exchange
from srt.data.sample import OK, Sample, answer_places
from srt.extras import require
from srt.options import TeacherOptions
from srt.reflection.calls import Dispatcher
from srt.reflection.chat import ChatBackend
from srt.reflection.checks import form_fault
from srt.reflection.function import FunctionBackend
from srt.reflection.local import LocalBackend
from srt.reflection.prompts import Prompts
from srt.reflection.protocol import (
    AnyQuestion,
    Backend,
    Phase,
    Reply,
    Request,
    Rewrite,
    RewriteCheck,
    TeacherFunction,
    Verdict,
)
from srt.reflection.replies import read_reply
from srt.reflection.store import Store
from srt.scoring.scores import Scores


def chat_backend(options: TeacherOptions) -> ChatBackend:
    if not options.teacher_base_url:
        return LocalBackend(options)
    require("openai", "A teacher on a server")
    from srt.reflection.server import ServerBackend

    backend = ServerBackend(options)
    backend.check()
    return backend


def open_calls(backend: Backend, options: TeacherOptions, default_cache: Path, run: str) -> Dispatcher:
    say(f"Rows go to {backend.description}, in at most {options.teacher_max_calls:,} calls.")
    store = Store(Path(options.teacher_cache or default_cache), run)
    return Dispatcher(backend, store, options.teacher_max_calls, options.teacher_calls_per_minute)


def request_for(sample: Sample, scores: Scores, phase: Phase, reason: str) -> Request | None:
    """None where the last exchange is nothing that a teacher could rewrite, such as a tool call."""
    asked, answered = last_exchange(sample.messages)
    if asked < 0 or sample.messages[answered].get("tool_calls"):
        return None
    instruction, response = (sample.messages[place]["content"] for place in (asked, answered))
    if not instruction.strip():
        return None
    # Truncation has taken the last exchange, so no rewrite of it could fit.
    if sample.truncated and len(sample.response_spans) < len({*answer_places(sample.messages), answered}):
        return None
    # Tool results between the two would no longer fit a new instruction.
    if phase == Phase.INSTRUCTION and answered != asked + 1:
        return None
    return Request(
        instruction, response, sample.messages, sample.row, sample.index, reason, scores.ifd, scores.rifd, phase
    )


class Teacher:
    """How rows are put to a teacher, and what is demanded of its replies.

    Args:
        options: Which model to ask, if any, and the limits on calls.
        function: The user's own teacher, in place of `teacher_model`: a function, or a back end for a chat model.
        prompts: What a chat model is asked.
        check: The user's veto on a rewrite.
    """

    def __init__(
        self,
        options: TeacherOptions,
        function: TeacherFunction | ChatBackend | None = None,
        prompts: Prompts | None = None,
        check: RewriteCheck | None = None,
    ) -> None:
        self.options, self.prompts, self.check = options, prompts or Prompts(), check
        self._chat = function if isinstance(function, ChatBackend) else None
        self.function = None if isinstance(function, ChatBackend) else function
        if self.function is not None and not callable(self.function):
            raise TypeError("`teacher` must be a function. To name a model, set `teacher_model`.")
        if function and options.teacher_model:
            raise ValueError("Pass either `teacher` or `teacher_model`, not both.")
        if (prompts and not (options.teacher_model or self._chat)) or (check and not self.has_teacher):
            raise ValueError("`prompts` needs a `teacher_model`, and `rewrite_check` needs a teacher of either kind.")

    @property
    def has_teacher(self) -> bool:
        return bool(self.function or self._chat or self.options.teacher_model)

    def connect(self) -> None:
        """Reach or load a model now, so that a wrong name fails before anything else is waited for."""
        if self.options.teacher_model and self._chat is None:
            self._chat = chat_backend(self.options)

    def open(self, default_cache: Path, run: str) -> Dispatcher:
        self.connect()
        backend = FunctionBackend(self.function, self.options.teacher_concurrency, run) if self.function else self._chat
        assert backend is not None
        return open_calls(backend, self.options, default_cache, run)

    def question(self, request: Request) -> AnyQuestion:
        return request if self.function else self.prompts.question(request)

    def read(self, reply: Reply, request: Request) -> Rewrite | Verdict:
        """The rewrite in a reply, or why there is none."""
        if reply.status != Verdict.ANSWERED:
            return reply.status
        rewrite = Rewrite(**json.loads(reply.text)) if self.function else read_reply(reply.text, request)
        if isinstance(rewrite, Verdict):
            return rewrite
        instruction = _encodable(rewrite.instruction or "") if request.phase == Phase.INSTRUCTION else None
        if instruction is not None and not instruction.strip():
            return Verdict.MALFORMED
        if not rewrite.response.strip():
            return Verdict.EMPTY
        return replace(rewrite, response=_encodable(rewrite.response), instruction=instruction)

    def sample(self, old: Sample, request: Request, rewrite: Rewrite, encoder: Encoder) -> Sample | Verdict:
        """The rewritten row, or why it can't take the old one's place."""
        if fault := form_fault(request, rewrite, encoder.renderer.special_tokens):
            return fault
        if self.check and not self.check(request, rewrite):
            return Verdict.FAILED_CHECK
        new = encoder.rewritten(old, rewrite.response, rewrite.instruction)
        return Verdict.TOO_LONG if new.truncated else new if new.status == OK else Verdict.UNUSABLE


def _encodable(text: str) -> str:
    """JSON can carry half of a surrogate pair, which no tokenizer or file takes."""
    return text.encode(errors="replace").decode()
