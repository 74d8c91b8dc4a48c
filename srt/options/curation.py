"""How a run curates."""

import math
import os
from dataclasses import dataclass, field
from enum import StrEnum, auto

from srt.options.base import option
from srt.options.columns import ColumnOptions
from srt.options.teacher import TeacherOptions


class Mode(StrEnum):
    FILTER = auto()
    REWEIGHT = auto()
    OBSERVE = auto()
    OFF = auto()


class SelectionPolicy(StrEnum):
    CALIBRATED = auto()
    TOP_IFD = auto()
    RANDOM = auto()


class Reason(StrEnum):
    """What was decided about a row."""

    SELECTED = auto()
    PROTECTED = auto()
    MISALIGNED = auto()
    OUTRANKED = auto()
    TOO_EASY = auto()
    TOO_HARD = auto()
    INFEASIBLE = auto()
    VETOED = auto()
    DUPLICATE = auto()
    SUSPECT = auto()
    CORRECTED = auto()
    NOT_IMPROVED = auto()
    UNSCORABLE = auto()

    @property
    def is_kept(self) -> bool:
        return self in (Reason.SELECTED, Reason.PROTECTED)

    @property
    def is_fault(self) -> bool:
        return not self.is_kept and self not in (Reason.OUTRANKED, Reason.SUSPECT)

    @property
    def is_reflectable(self) -> bool:
        return not self.is_kept and self not in (Reason.DUPLICATE, Reason.CORRECTED, Reason.NOT_IMPROVED)


REJECTIONS = tuple(reason for reason in Reason if not reason.is_kept)
_CHOICES = {
    "curation_mode": [mode.value for mode in Mode],
    "selection_policy": [policy.value for policy in SelectionPolicy],
    "reflect_on": [reason.value for reason in Reason if reason.is_reflectable],
}


@dataclass
class CurationOptions(TeacherOptions, ColumnOptions):
    """Fixed words are held as plain strings, since a config is parsed from flags and saved as JSON."""

    curation_mode: str = option(
        Mode.FILTER.value,
        "Train on kept rows only, weight all rows, only log what filtering would do, or score nothing.",
        choices=_CHOICES["curation_mode"],
    )
    keep_ratio: float = option(1.0, "The share of rows to train on. At 1, only faulty rows are dropped.")
    selection_policy: str = option(
        SelectionPolicy.CALIBRATED.value, "How rows are checked and ranked.", choices=_CHOICES["selection_policy"]
    )
    drop_duplicates: bool = option(False, "Reject a row that repeats an earlier one, exactly or nearly.")
    min_ifd: float | None = option(None, "Reject rows with a lower IFD as `too_easy`.")
    max_ifd: float | None = option(None, "Reject rows with a higher IFD as `too_hard`.")
    max_rifd: float | None = option(None, "Reject rows with a higher r-IFD as `infeasible`.")
    select_within: str | None = option(None, "A column whose values each keep their share of the rows.")
    protect_column: str | None = option(None, "A column that is true for rows that must always be trained on.")
    overrides_file: str | None = option(None, "A table with `index` and `decision`: rows to `keep` or `drop`.")
    exact_scores: bool = option(False, "Compute every candidate's IFD and r-IFD in full, and estimate none.")
    scoring_token_budget: int | None = option(None, "Tokens in one scoring pass. By default, set by the device.")
    reflect_on: list[str] = field(
        default_factory=lambda: [Reason.MISALIGNED.value], metadata={"help": "The reasons that go to the teacher."}
    )
    rewrite_share: float = option(0.0, "The share of each batch that waits for accepted rewrites.")
    teacher_final_wait: float = option(60.0, "Seconds to wait for teacher calls in flight when training ends.")
    log_samples: bool = option(False, "Send sample text to Weights & Biases.")

    def check_curation(self) -> None:
        self.check_teacher()
        if isinstance(self.reflect_on, str):
            self.reflect_on = [self.reflect_on]
        if self.overrides_file is not None:
            self.overrides_file = os.fspath(self.overrides_file)
        for name, allowed in _CHOICES.items():
            for value in self.reflect_on if name == "reflect_on" else [getattr(self, name)]:
                if value not in allowed:
                    raise ValueError(f"`{name}` can't be {value!r}. Choose from: {', '.join(allowed)}.")
        if not (isinstance(self.keep_ratio, int | float) and 0 < self.keep_ratio <= 1):
            raise ValueError(f"`keep_ratio` must be above 0 and at most 1, not {self.keep_ratio!r}. A half is 0.5.")
        if not (isinstance(self.rewrite_share, int | float) and 0 <= self.rewrite_share <= 1):
            raise ValueError(f"`rewrite_share` must be from 0 to 1, not {self.rewrite_share!r}. A half is 0.5.")
        for name in ("min_ifd", "max_ifd", "max_rifd", "scoring_token_budget"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise ValueError(f"`{name}` must be a positive number or None, not {value!r}.")
        if (self.min_ifd or 0) >= (math.inf if self.max_ifd is None else self.max_ifd):
            raise ValueError("`min_ifd` must be below `max_ifd`, or no row can pass.")
        if not 0 <= self.teacher_final_wait < math.inf:
            raise ValueError(f"`teacher_final_wait` must be a number of seconds, not {self.teacher_final_wait!r}.")

    @property
    def share_kept(self) -> float:
        """Reweighting has a place for every row."""
        return 1.0 if self.curation_mode == Mode.REWEIGHT else self.keep_ratio

    @property
    def calls_teacher(self) -> bool:
        return self.curation_mode in (Mode.FILTER, Mode.REWEIGHT)

    @property
    def needs_exact_scores(self) -> bool:
        """A fixed bound means nothing for an estimate."""
        is_bounded = (self.min_ifd, self.max_ifd, self.max_rifd) != (None,) * 3
        return self.exact_scores or is_bounded or self.selection_policy == SelectionPolicy.TOP_IFD

    def changed(self) -> dict[str, object]:
        defaults = vars(CurationOptions())
        return {name: getattr(self, name) for name in defaults if getattr(self, name) != defaults[name]}
