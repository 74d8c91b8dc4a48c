"""Candidates in, decisions out. Every reason that a row can be given is given here."""

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from srt.data.forms import as_text
from srt.data.sample import OK, Sample, Status
from srt.options import CurationOptions, Mode, Reason, SelectionPolicy
from srt.reflection.protocol import Verdict
from srt.selection.decision import Candidate, Decision, Policy, Rule
from srt.selection.overrides import OVERRIDE, Choice, Overrides
from srt.selection.ranking import MOST_LEAN, Lottery, calibrated_priorities, weights
from srt.selection.repeats import Repeat, Repeats
from srt.selection.tally import Tally

MAX_GROUPS = 1000
_TRUE = ("true", "1", "1.0", "yes", "y", "t")


class Selector:
    """It changes its saved state only in `remember`, so a checkpoint in mid-step holds that of the step before."""

    def __init__(
        self,
        options: CurationOptions,
        policy: Policy | None,
        rules: Sequence[Rule],
        repeats: Repeats | None,
        packs: bool,
        overrides: Overrides | None = None,
    ) -> None:
        is_off = options.curation_mode == Mode.OFF
        self.options, self.repeats, self.packs = options, repeats, packs
        self.overrides = overrides or Overrides()
        self.policy, self.rules = (None, ()) if is_off else (policy, rules)
        self.selection = SelectionPolicy.RANDOM if is_off else SelectionPolicy(options.selection_policy)
        self.times_trained, self.compared = Tally(), Tally()  # `compared` marks the rows in `repeats`
        self.recent_ifd: deque[float] = deque(maxlen=256)
        self.credit: dict[str, float] = {}  # the places owed to each `select_within` group

    @property
    def needs_scores_first(self) -> bool:
        """Whether scores decide anything before the training pass has read the rows."""
        return self.policy is not None or self.options.keep_ratio < 1 or self.options.curation_mode == Mode.REWEIGHT

    def size(self, sample: Sample) -> int:
        """The places that a row takes: one, or its tokens under packing."""
        return len(sample.ids) if self.packs else 1

    def cost(self, decisions: Iterable[Decision]) -> int:
        return sum(self.size(each.sample) for each in decisions)

    def favoured(self, samples: Sequence[Sample], places: int, lottery: Lottery) -> set[int]:
        """The rows whose lot wins them a place, whatever anyone's scores turn out to be."""
        if self.policy or self.selection != SelectionPolicy.CALIBRATED or self.options.share_kept == 1:
            return set()
        lots = {each.index: lottery.lot(each.index, self.times_trained[each.index]) for each in samples}
        ranked = sorted(samples, key=lambda each: -lots[each.index])
        ends = zip(ranked, accumulate(map(self.size, ranked)), strict=True)
        best_loser = next((lots[each.index] for each, end in ends if end > places), -math.inf)
        return {index for index, lot in lots.items() if lot > best_loser + MOST_LEAN}

    def screen(self, candidates: Sequence[Candidate], corrected: Container[int] = ()) -> list[Decision]:
        """Reject each row that must not be trained on, whatever else the window holds. The rest are `selected`."""
        return [self._screened(candidate, corrected) for candidate in candidates]

    def reconsider(self, decision: Decision, candidate: Candidate) -> Decision:
        """The decision on a row, once the student has read more of it."""
        decision = replace(decision, candidate=replace(candidate, times_trained=decision.candidate.times_trained))
        fault = candidate.inspection.fault
        if fault and decision.reason == Reason.SELECTED and self.selection == SelectionPolicy.CALIBRATED:
            return decision.rejected(Reason.MISALIGNED, fault.cause, fault.evidence)
        return decision

    def hold(self, decision: Decision) -> Decision:
        return decision.rejected(Reason.SUSPECT, "doubt", decision.candidate.doubt)

    def judged(self, rewrite: Decision, verdict: Verdict) -> Decision:
        if verdict == Verdict.ACCEPTED:
            return replace(rewrite, has_place=True)
        return rewrite.rejected(Reason.NOT_IMPROVED, rewrite.cause or verdict, rewrite.evidence)

    def choose(self, decisions: Sequence[Decision], places: int, can_see: bool, lottery: Lottery) -> list[Decision]:
        """Give the window's places to the best of the sound rows, and weigh those."""
        sound = [each for each in decisions if each.is_kept and not each.has_place]
        priorities = dict(
            zip(sound, self._priorities([each.candidate for each in sound], can_see, lottery), strict=True)
        )
        ranked = {each: priority for each, priority in priorities.items() if priority is not None}
        chosen = sorted(ranked, key=ranked.__getitem__, reverse=True)
        if self.options.share_kept < 1 or self.options.rewrite_share:  # otherwise no sound row ever loses its place
            chosen = self._fill(decisions, chosen, places)
        weight = dict.fromkeys(chosen, 1.0)
        if self.options.curation_mode == Mode.REWEIGHT and chosen:
            candidates = [each.candidate for each in chosen]
            weight = dict(zip(chosen, weights(candidates, self._difficulty(candidates, can_see)), strict=True))

        def final(decision: Decision) -> Decision:
            if decision in weight:
                return replace(decision, weight=weight[decision])
            if decision in ranked:
                return decision.rejected(Reason.OUTRANKED, "priority", float(ranked[decision]))
            return decision.rejected(Reason.VETOED, "policy") if decision in priorities else decision

        return list(map(final, decisions))

    def remember(self, decisions: Sequence[Decision], places: int) -> None:
        self.credit = self._credit(decisions, places)
        for decision in decisions:
            index, ifd = decision.sample.index, decision.candidate.scores.ifd
            if decision.is_kept:
                self.times_trained.add(index)
            if ifd is not None:
                self.recent_ifd.append(ifd)
            if self.repeats and not decision.sample.is_rewrite:
                if decision.reason.is_fault:
                    self.repeats.forget(index)
                self.compared[index] = index in self.repeats
        for group in {each.group or "" for each in decisions}:  # a spell of junk must not build up an endless claim
            self.credit[group] = min(self.credit[group], self.cost(decisions))

    def state_dict(self) -> dict[str, Any]:
        tallies = {"times_trained": self.times_trained.saved(), "compared": self.compared.saved()}
        return tallies | {"recent_ifd": list(self.recent_ifd), "credit": self.credit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.times_trained, self.compared = Tally(state["times_trained"]), Tally(state["compared"])
        self.recent_ifd.extend(state["recent_ifd"])
        self.credit = state["credit"]

    def _screened(self, candidate: Candidate, corrected: Container[int]) -> Decision:
        sample, options = candidate.sample, self.options
        group = as_text(sample.row.get(options.select_within)) if options.select_within else None
        candidate = replace(candidate, times_trained=self.times_trained[sample.index])
        decision = Decision(candidate, Reason.SELECTED, weight=1.0, group=group)
        if marked := self._as_marked(decision):
            return marked
        if as_text(sample.row.get(options.protect_column or "")).strip().casefold() in _TRUE and sample.is_trainable:
            return replace(decision, reason=Reason.PROTECTED, has_place=True)
        if candidate.scores.status != OK:
            return decision.rejected(Reason.UNSCORABLE, candidate.scores.status)
        if sample.index in corrected and not sample.is_rewrite:
            return decision.rejected(Reason.CORRECTED, "teacher")
        if word := self._broken_rule(sample):
            return decision.rejected(Reason.VETOED, word)
        if bound := self._broken_bound(candidate):
            return decision.rejected(*bound)
        decision = self.reconsider(decision, candidate)
        repeat: Repeat | None = (
            self.repeats.note(sample) if self.repeats and decision.is_kept and not sample.is_rewrite else None
        )
        if repeat is None:
            return decision
        decision = replace(decision, duplicate_of=repeat.of)
        return (
            decision.rejected(Reason.DUPLICATE, "duplicate", repeat.similarity) if options.drop_duplicates else decision
        )

    def _as_marked(self, decision: Decision) -> Decision | None:
        """A mark is on the row as it was given, so it leaves no room for a rewrite."""
        sample = decision.sample
        choice = self.overrides.choice(sample.index)
        if choice == Choice.DROP or (choice and sample.is_rewrite):
            return decision.rejected(Reason.VETOED, OVERRIDE)
        if choice == Choice.KEEP and sample.is_trainable and sample.status != Status.RESPONSE_TRUNCATED:
            return replace(decision, reason=Reason.PROTECTED, cause=OVERRIDE, has_place=True)
        return None

    def _broken_rule(self, sample: Sample) -> str | None:
        for rule in self.rules:
            word = rule(sample)
            if word is not None and not (isinstance(word, str) and word):
                name = getattr(rule, "__name__", rule)
                raise TypeError(f"The rule {name} must return None or a word for the fault, not {word!r}.")
            if word:
                return word
        return None

    def _broken_bound(self, candidate: Candidate) -> tuple[Reason, str, float] | None:
        options, scores = self.options, candidate.scores
        if scores.ifd is None or scores.rifd is None:
            return None
        published = scores.published_fault if self.selection == SelectionPolicy.TOP_IFD else None
        bounds = [
            (published == Reason.MISALIGNED, Reason.MISALIGNED, "ifd", scores.ifd),
            (options.min_ifd is not None and scores.ifd < options.min_ifd, Reason.TOO_EASY, "ifd", scores.ifd),
            (options.max_ifd is not None and scores.ifd > options.max_ifd, Reason.TOO_HARD, "ifd", scores.ifd),
            (options.max_rifd is not None and scores.rifd > options.max_rifd, Reason.INFEASIBLE, "rifd", scores.rifd),
            (published == Reason.INFEASIBLE, Reason.INFEASIBLE, "rifd", scores.rifd),
        ]
        return next((bound[1:] for bound in bounds if bound[0]), None)

    def _priorities(self, candidates: list[Candidate], can_see: bool, lottery: Lottery) -> Sequence[float | None]:
        if self.policy and candidates:
            priorities = list(self.policy(candidates))
            if len(priorities) != len(candidates) or any(each is not None and math.isnan(each) for each in priorities):
                raise ValueError(f"`policy` must return a number or None for each of its {len(candidates)} candidates.")
            return priorities
        if self.selection == SelectionPolicy.TOP_IFD:
            return [each.scores.ifd for each in candidates]
        if self.selection == SelectionPolicy.RANDOM:
            return np.random.default_rng(lottery).random(len(candidates)).tolist()
        return calibrated_priorities(candidates, self._difficulty(candidates, can_see), lottery)

    def _difficulty(self, candidates: Sequence[Candidate], can_see: bool) -> np.ndarray:
        """IFD as a quantile of recent rows. Without a gate, a high IFD is as likely to mean junk, so all are equal."""
        if self.selection == SelectionPolicy.RANDOM or (self.selection == SelectionPolicy.CALIBRATED and not can_see):
            return np.full(len(candidates), 0.5)
        own = [each.scores.ifd for each in candidates]
        recent = np.sort([*self.recent_ifd, *(ifd for ifd in own if ifd is not None)])
        return np.searchsorted(recent, [ifd or 0.0 for ifd in own]) / max(1, len(recent))

    def _credit(
        self, decisions: Sequence[Decision], places: int, taken: Container[Decision] | None = None
    ) -> dict[str, float]:
        """What each group is owed after this window, where `taken` have its places. By default those kept have."""
        credit, share = dict(self.credit), places / max(1, self.cost(decisions))
        for each in decisions:
            is_taken = each.is_kept if taken is None else each in taken
            credit[each.group or ""] = credit.get(each.group or "", 0) + self.size(each.sample) * (share - is_taken)
        if len(credit) > MAX_GROUPS:
            raise ValueError(f"`select_within` needs a column with at most {MAX_GROUPS} different values.")
        return credit

    def _fill(self, window: Sequence[Decision], ranked: list[Decision], places: int) -> list[Decision]:
        """Each free place goes to the best row of the group that is owed the most."""
        placed = {each for each in window if each.has_place}
        credit, free = self._credit(window, places, placed), places - self.cost(placed)
        queues: dict[str, deque[Decision]] = defaultdict(deque)
        for decision in ranked:
            queues[decision.group or ""].append(decision)
        chosen: list[Decision] = []
        while queues and free > 0:
            group = max(queues, key=credit.__getitem__)
            decision = queues[group].popleft()
            if not queues[group]:
                del queues[group]
            cost = self.size(decision.sample)
            if cost <= 2 * free or not chosen:  # under packing, as likely to end over as under
                chosen.append(decision)
                free -= cost
                credit[group] -= cost
        return chosen
