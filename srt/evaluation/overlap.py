"""How closely a short answer matches the reference."""

import re

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese, where a character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_SHORT_WORDS, _SHORT_CHARACTERS = 20, 160


def is_short(answer: str) -> bool:
    """A longer answer can be right in too many wordings for a match to mean much."""
    return 0 < len(answer.strip()) <= _SHORT_CHARACTERS and len(_words(answer)) <= _SHORT_WORDS


def exact_match(answer: str, reference: str) -> float:
    """Case, spacing and a final full stop don't count. Other punctuation does: -5 isn't 5."""
    first, second = (text.casefold().strip().removesuffix(".").split() for text in (answer, reference))
    return float(first == second)


def rouge_l(answer: str, reference: str) -> float:
    """The F1 score of the longest common subsequence of words, with no stemming."""
    given, expected = _words(answer), _words(reference)
    if not (given and expected):
        return exact_match(answer, reference)
    longest = [0] * (len(expected) + 1)
    for word in given:
        before = longest.copy()
        for place, other in enumerate(expected):
            longest[place + 1] = before[place] + 1 if word == other else max(before[place + 1], longest[place])
    return 2 * longest[-1] / (len(given) + len(expected))


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
