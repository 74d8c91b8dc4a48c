"""Answers that are easy to predict for the wrong reason. They save many nats, so losses alone would favour them."""

import numpy as np

from srt.data.sample import Tokens


def is_echo(instruction: str, answer: str) -> bool:
    """Whether the answer ends by saying the instruction, or the start of it, and adds little before that."""
    asked, said = (" ".join(text.casefold().split()).strip(" \"'.?!:") for text in (instruction, answer))
    start = said.find(asked[:8])
    if len(asked.encode()) < 8 or start < 0:
        return False
    copy = said[start:]
    rest = copy.replace(asked, "").strip(" \"'.?!:")
    return asked.startswith(rest) and (len(copy) >= start or (asked in copy and start < 250))


def repeated_phrase(answer: Tokens) -> tuple[Tokens, float] | None:
    """A phrase that is said three times or more in a row and makes up a good part of the answer, and how often."""
    tokens = np.array(answer, dtype=np.int32)
    for end in (len(tokens) - 2, len(tokens) * 2 // 3):
        # The distance back to the same few tokens is the only period worth trying.
        earlier = tokens[: end - 1].tobytes().rfind(tokens[end - 6 : end].tobytes()) if end > 6 else -1
        if earlier >= 0:
            period = end - 6 - earlier // tokens.itemsize
            repeats = (tokens[period:] == tokens[:-period]).tobytes()
            run = max(repeats.split(b"\0"), key=len)
            if len(run) >= max(2 * period, 12, len(tokens) // 6 - period):
                start = repeats.index(run)
                return answer[start : start + period], 1 + len(run) / period
    return None


def is_loop(answer: Tokens) -> bool:
    return repeated_phrase(answer) is not None
