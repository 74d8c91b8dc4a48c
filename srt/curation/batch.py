"""A step's batch while rewrites join it. It is kept on the main rank only."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from srt.curation.window import Window
from srt.options import CurationOptions, Reason
from srt.selection.decision import Decision
from srt.selection.selector import Selector

REWRITTEN = "rewritten"  # the cause, where a row makes way for its own rewrite


class Batch:
    """Sizes are in places: rows, or tokens under packing."""

    def __init__(
        self, window: Window, decisions: Sequence[Decision], options: CurationOptions, selector: Selector
    ) -> None:
        self.window, self.decisions, self._selector = window, list(decisions), selector
        self.quota = math.ceil(round(options.rewrite_share * window.places, 6))  # the places that wait for rewrites
        self.keeps_every_row = options.share_kept == 1 and not self.quota
        self.usual_row = selector.cost(decisions) / len(decisions) if decisions else 1.0

    @property
    def sound_originals(self) -> list[Decision]:
        return [each for each in self.decisions if each.reason == Reason.SELECTED and not each.sample.is_rewrite]

    @property
    def shortfall(self) -> int:
        """What rewrites lack of their quota."""
        placed = (each for each in self.decisions if each.has_place and each.sample.is_rewrite)
        return self.quota - self._selector.cost(placed)

    @property
    def room(self) -> int:
        """What new rewrites may take. With no quota they outrank other rows, unless every sound row is to be kept."""
        if self.quota or self.keeps_every_row:
            return max(self.shortfall if self.quota else 0, self._vacant())
        return self.window.places - self._selector.cost(each for each in self.decisions if each.has_place)

    def swap(self, old: Decision, new: Decision) -> None:
        self.decisions[self.decisions.index(old)] = new

    def place_drawn_rewrites(self) -> None:
        """Those that the window drew, in place of their rows, count towards the quota."""
        shortfall = self.shortfall
        for decision in list(self.decisions):
            if shortfall > 0 and decision.is_kept and decision.sample.is_rewrite and not decision.has_place:
                self.swap(decision, replace(decision, has_place=True))
                shortfall -= self._selector.size(decision.sample)

    def drop_outdated(self, rewritten: Container[int], corrected: Container[int]) -> None:
        """A reply may come in the very step that would train on the version that it replaces."""
        latest = {each.sample.index: each for each in self.decisions if each.is_kept and each.sample.is_rewrite}
        for decision in [each for each in self.decisions if each.reason == Reason.SELECTED]:
            index = decision.sample.index
            if index in rewritten and latest.get(index) is decision:
                continue
            if index in corrected:
                self.swap(decision, decision.rejected(Reason.CORRECTED, "teacher"))
            elif index in rewritten:
                self.swap(decision, decision.rejected(Reason.OUTRANKED, REWRITTEN))

    def make_way(self, sent: Container[int]) -> None:
        """The quota leaves some rows out. Let it be those that will come back as rewrites."""
        spare = -self._vacant() if self.quota else 0
        for decision in self.sound_originals:
            size = self._selector.size(decision.sample)
            if decision.sample.index in sent and size <= spare:
                self.swap(decision, decision.rejected(Reason.OUTRANKED, REWRITTEN))
                spare -= size

    def _vacant(self) -> int:
        return self.window.places - self._selector.cost(each for each in self.decisions if each.is_kept)
