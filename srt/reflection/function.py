"""A teacher that is a Python function, plain or async."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Sequence
from dataclasses import asdict
from functools import cached_property
from threading import Event, Lock, Thread
from typing import Any

from srt.reflection.protocol import Reply, Request, Rewrite, TeacherFunction, Verdict


class FunctionBackend:
    batch_size = 1
    seconds_to_stop = 0.0

    def __init__(self, function: TeacherFunction, workers: int, run: str) -> None:
        self.function, self.workers = function, workers
        self.description = f"the function {getattr(function, '__name__', type(function).__name__)}"
        # Nothing tells us when a function's code changes, so only its author can let replies outlive a run.
        self.identity = getattr(function, "cache_key", None) or run
        self._lock = Lock()

    def cache_key(self, question: Request) -> list:
        return ["function", self.identity, question.phase, question.messages, question.row]

    def answer(self, questions: Sequence[Request], stop: Event) -> list[Reply]:
        (request,) = questions
        result: Any = self.function(request)
        if inspect.isawaitable(result):
            with self._lock:
                loop = self._loop
            result = asyncio.run_coroutine_threadsafe(_awaited(result), loop).result()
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
        return [Reply(json.dumps(asdict(result)))]

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop for all calls, since an async client is tied to the loop that first used it."""
        loop = asyncio.new_event_loop()
        Thread(target=loop.run_forever, daemon=True).start()
        return loop


async def _awaited(result: Awaitable) -> Any:
    return await result
