"""What all teachers that are chat models share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from threading import Event

from srt.reflection.protocol import Question, Reply

_BYTES_PER_TOKEN = 4


class ChatBackend(ABC):
    """The base of a back end for a chat model. Write `answer`, and pass an instance as `teacher`.

    Args:
        description: Its name on the console.
        identity: All but the prompt that a reply depends on, as JSON values.
        max_tokens: The longest reply.
        workers: How many threads call `answer` at once.
        batch_size: The most questions in one call of `answer`.
    """

    seconds_to_stop = 0.0

    def __init__(
        self, description: str, identity: Sequence[object], max_tokens: int, workers: int = 1, batch_size: int = 1
    ) -> None:
        self.description, self.identity, self.max_tokens = description, identity, max_tokens
        self.workers, self.batch_size = workers, batch_size

    @abstractmethod
    def answer(self, questions: Sequence[Question], stop: Event) -> list[Reply]:
        """One reply for each question, with its parts tagged. Raises `Unavailable` if the call isn't taken."""

    def cache_keys(self, question: Question) -> list[list[object]]:
        return [[*self.identity, text] for text in (question.text, question.former_text) if text is not None]

    def token_estimate(self, question: Question) -> tuple[int, int]:
        return len(question.text.encode(errors="replace")) // _BYTES_PER_TOKEN, self.max_tokens
