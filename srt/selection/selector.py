"""Scores in, decisions and weights out."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from srt.data.sample import OK
from srt.options import CurationOptions
from srt.scoring.screen import Decoys
from srt.selection.gate import MISALIGNED_ABOVE, Gate
from srt.selection.policies import Candidate, Policy, calibrated_priorities, weights

MAX_GROUPS = 1000


class Selector:
    def __init__(self, options: CurationOptions, policy: Policy | None = None) -> None:
        self.options, self.policy = options, policy
        self.gate = Gate()
        self.recent_ifd: deque[float] = deque(maxlen=256)
        self.credit: dict[str, float] = {}  # the places owed to each `select_within` group

    def learn(self, candidates: Sequence[Candidate], decoys: Decoys) -> None:
        self.gate.update([each.evidence for each in candidates if each.evidence], decoys)
        self.recent_ifd.extend(each.scores.ifd for each in candidates if each.scores.ifd is not None)

    def reject_unfit(self, candidates: Sequence[Candidate]) -> None:
        """Give a reason to each row that must not be trained on, whatever else the window holds."""
        for candidate in candidates:
            if candidate.evidence and self.options.selection_policy == "calibrated":
                candidate.junk_probability = self.gate.junk_probability(candidate.evidence)
            candidate.reason = candidate.reason or self._fault(candidate)

    def choose(self, candidates: Sequence[Candidate], places: int, rng: np.random.Generator) -> None:
        """Decide about each row that has no reason yet. Rows that are already kept take their places first."""
        undecided = [each for each in candidates if each.reason is None]
        ranked = self._ranked(undecided, rng)
        for candidate in undecided:
            candidate.reason = "outranked"
        for candidate in self._fill(candidates, ranked, places):
            candidate.reason = "selected"
        for candidate in candidates:
            candidate.weight = float(candidate.is_kept)
        chosen = [each for each in undecided if each.is_kept]
        if self.options.curation_mode == "reweight" and chosen:
            for candidate, weight in zip(chosen, weights(chosen, self._difficulty(chosen)), strict=True):
                candidate.weight = weight

    def state_dict(self) -> dict[str, Any]:
        return {"gate": self.gate.state_dict(), "recent_ifd": list(self.recent_ifd), "credit": dict(self.credit)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.gate.load_state_dict(state["gate"])
        self.recent_ifd.extend(state["recent_ifd"])
        self.credit = dict(state["credit"])

    def _fault(self, candidate: Candidate) -> str | None:
        options, ifd, rifd = self.options, candidate.scores.ifd, candidate.scores.rifd
        if candidate.scores.status != OK or ifd is None or rifd is None:
            return "unscorable"
        is_published_rule = options.selection_policy == "top_ifd"
        faults = {
            "misaligned": ifd >= 1 if is_published_rule else candidate.junk_probability > MISALIGNED_ABOVE,
            "too_easy": options.min_ifd is not None and ifd < options.min_ifd,
            "too_hard": options.max_ifd is not None and ifd > options.max_ifd,
            "infeasible": (options.max_rifd is not None and rifd > options.max_rifd)
            or (is_published_rule and rifd >= 1),
        }
        return next((reason for reason, applies in faults.items() if applies), None)

    def _difficulty(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """IFD as a quantile of recent rows. Without a gate, a high IFD is as likely to mean junk, so all are equal."""
        policy = self.options.selection_policy
        if policy == "random" or (policy == "calibrated" and not self.gate.is_active):
            return np.full(len(candidates), 0.5)
        ranks = np.searchsorted(np.sort(self.recent_ifd), [each.scores.ifd or 0.0 for each in candidates])
        return ranks / max(1, len(self.recent_ifd))

    def _ranked(self, candidates: list[Candidate], rng: np.random.Generator) -> list[Candidate]:
        priorities: Sequence[float | None]
        if not candidates:
            return []
        if self.policy:
            priorities = list(self.policy(candidates))
            if len(priorities) != len(candidates) or any(each is not None and math.isnan(each) for each in priorities):
                raise ValueError(f"`policy` must return a number or None for each of its {len(candidates)} candidates.")
        elif self.options.selection_policy == "top_ifd":
            priorities = [each.scores.ifd for each in candidates]
        elif self.options.selection_policy == "random":
            priorities = rng.random(len(candidates)).tolist()
        else:
            priorities = calibrated_priorities(candidates, self._difficulty(candidates), rng)
        order = sorted((-priority, place) for place, priority in enumerate(priorities) if priority is not None)
        return [candidates[place] for _, place in order]

    def _fill(self, window: Sequence[Candidate], ranked: list[Candidate], places: int) -> list[Candidate]:
        """Each place goes to the best row of the group that is owed the most."""
        drawn = sum(each.cost for each in window)
        for candidate in window:
            group = candidate.group or ""
            self.credit[group] = self.credit.get(group, 0) + candidate.cost * (places / drawn - candidate.is_kept)
        if len(self.credit) > MAX_GROUPS:
            raise ValueError(f"`select_within` needs a column with at most {MAX_GROUPS} different values.")
        queues: dict[str, deque[Candidate]] = defaultdict(deque)
        for candidate in ranked:
            queues[candidate.group or ""].append(candidate)

        chosen: list[Candidate] = []
        free = places - sum(each.cost for each in window if each.is_kept)
        while queues and free > 0:
            group = max(queues, key=self.credit.__getitem__)
            candidate = queues[group].popleft()
            if not queues[group]:
                del queues[group]
            if candidate.cost <= 2 * free or not chosen:  # under packing, as likely to end over as under
                chosen.append(candidate)
                free -= candidate.cost
                self.credit[group] -= candidate.cost
        for group in {each.group or "" for each in window}:  # a spell of junk must not build up an endless claim
            self.credit[group] = min(self.credit[group], drawn)
        return chosen
