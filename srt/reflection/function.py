"""A teacher that is a Python function, plain or async."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Sequence
from dataclasses import asdict
from functools import cached_property
from threading import Event, Lock, Thread

from srt.reflection.former import former_messages
from srt.reflection.keys import describe_error
from srt.reflection.protocol import Reply, Request, Rewrite, TeacherFunction, Unavailable, Verdict


class FunctionBackend:
    batch_size = 1
    seconds_to_stop = 0.0

    def __init__(self, function: TeacherFunction, workers: int, run: str) -> None:
        self.function, self.workers = function, workers
        self.description = f"the function {getattr(function, '__name__', type(function).__name__)}"
        # Nothing tells us when a function's code changes, so only its author can let replies outlive a run.
        self.identity = getattr(function, "cache_key", None) or run
        self._lock = Lock()

    def cache_keys(self, question: Request) -> list[list[object]]:
        readings = (question.messages, former_messages(question))
        return [["function", self.identity, question.phase, messages, question.row] for messages in readings]

    def token_estimate(self, question: Request) -> tuple[int, int]:
        return 0, 0

    def answer(self, questions: Sequence[Request], stop: Event) -> list[Reply]:
        (request,) = questions
        try:
            result = self._call(request)
        except ConnectionError as error:
            raise Unavailable(describe_error(error), may_be_the_question=True) from None
        if result is None:
            return [Reply(status=Verdict.DECLINED)]
        if not (
            isinstance(result, Rewrite)
            and isinstance(result.response, str)
            and isinstance(result.instruction, str | None)
        ):
            raise TypeError(
                f"A teacher must return Rewrite(response=...) with text, or None, not {type(result).__name__}"
            )
        fields = asdict(result) | {"corrects": bool(result.corrects)}  # a comparison may have made it numpy's bool
        return [Reply(json.dumps(fields), Verdict.ANSWERED if result.response.strip() else Verdict.EMPTY)]

    def _call(self, request: Request) -> object:
        result = self.function(request)
        if not inspect.isawaitable(result):
            return result
        with self._lock:
            loop = self._loop
        return asyncio.run_coroutine_threadsafe(_awaited(result), loop).result()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop for all calls, since an async client is tied to the loop that first used it."""
        loop = asyncio.new_event_loop()
        Thread(target=loop.run_forever, daemon=True).start()
        return loop


async def _awaited(result: Awaitable[object]) -> object:
    return await result
