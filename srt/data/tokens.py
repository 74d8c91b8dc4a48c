"""Labels and spans of tokens, and carrying them from one tokenization of a row to another."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

from srt.data.sample import IGNORED, Span, Tokens, shared_length


def token_spans(offsets: Sequence[Span], spans: Sequence[Span]) -> tuple[Span, ...]:
    """The tokens that overlap each span of characters. A token merged across a boundary belongs to the span."""
    while offsets and offsets[-1] == (0, 0):  # tokens that the tokenizer appends
        offsets = offsets[:-1]
    found = (
        (
            bisect_right(offsets, start, key=lambda offset: offset[1]),
            bisect_left(offsets, stop, key=lambda offset: offset[0]),
        )
        for start, stop in spans
        if start < stop
    )
    return tuple((start, stop) for start, stop in found if start < stop)


def masked(labels: Tokens, keep: Iterable[int]) -> Tokens:
    return tuple(label if kept else IGNORED for label, kept in zip(labels, keep, strict=False))


def masked_within(labels: Tokens, spans: Iterable[Span]) -> Tokens:
    for start, stop in spans:
        labels = labels[:start] + (IGNORED,) * len(labels[start:stop]) + labels[stop:]
    return labels


class Alignment:
    """The runs of tokens that two versions of a row share, as when a template printed another date in one."""

    def __init__(self, old: Tokens, new: Tokens) -> None:
        self.old, self.new = old, new
        head = shared_length(old, new)
        blocks = SequenceMatcher(None, old[head:], new[head:]).get_matching_blocks()
        self.runs = [(0, 0, head), *((head + a, head + b, size) for a, b, size in blocks if size)]

    @property
    def is_cut(self) -> bool:
        """Whether the new version ends where the old one goes on."""
        old_start, new_start, size = self.runs[-1]
        return new_start + size == len(self.new) and old_start + size < len(self.old)

    def spans(self, spans: Sequence[Span]) -> tuple[Span, ...] | None:
        """Where old spans lie in the new version, or None if one has changed. Those past a cut lie past its end."""
        moved = []
        for start, stop in spans:
            for run in self.runs:
                old_start, new_start, size = run
                if old_start <= start and (stop <= old_start + size or (run is self.runs[-1] and self.is_cut)):
                    moved.append((start - old_start + new_start, stop - old_start + new_start))
                    break
            else:
                return None
        return tuple(moved)

    def kept(self, labels: Tokens, answers: Sequence[Span] = ()) -> list[bool]:
        """For each new token, whether the old labels cover it.

        One that was added is covered if it is in `answers`, or if the tokens on both sides of it are.
        """
        kept: list[bool] = []
        for old_start, new_start, size in [*self.runs, (len(self.old), len(self.new), 0)]:
            shared = [label != IGNORED for label in labels[old_start : old_start + size]]
            is_amid_labels = all(kept[-1:] + shared[:1])
            added = range(len(kept), new_start)
            kept += [is_amid_labels or any(start <= place < stop for start, stop in answers) for place in added]
            kept += shared
        return kept
