"""How a run curates."""

import math
from dataclasses import dataclass, field
from typing import Any

from srt.options.base import option
from srt.options.columns import ColumnOptions
from srt.options.teacher import TeacherOptions

MODES = ("filter", "reweight", "observe")
POLICIES = ("calibrated", "top_ifd", "random")
REFLECTABLE_REASONS = ("misaligned", "outranked", "too_easy", "too_hard", "infeasible")


@dataclass
class CurationOptions(TeacherOptions, ColumnOptions):
    curation_mode: str = option(
        "filter", "Train on kept rows only, weight all rows, or only log what filtering would do.", choices=MODES
    )
    keep_ratio: float = option(1.0, "The share of rows to train on. At 1, only rows that fail the gate are dropped.")
    selection_policy: str = option("calibrated", "How rows are gated and ranked.", choices=POLICIES)
    min_ifd: float | None = option(None, "Reject rows with a lower IFD as `too_easy`.")
    max_ifd: float | None = option(None, "Reject rows with a higher IFD as `too_hard`.")
    max_rifd: float | None = option(None, "Reject rows with a higher r-IFD as `infeasible`.")
    select_within: str | None = option(None, "A column whose values each keep their share of the rows.")
    protect_column: str | None = option(None, "A column that is true for rows that must always be trained on.")
    exact_scores: bool = option(False, "Score every token of every candidate, not only the first of each side.")
    scoring_token_budget: int | None = option(None, "Tokens in one scoring pass. By default, set by the device.")
    reflect_on: list[str] = field(
        default_factory=lambda: ["misaligned"], metadata={"help": "The rejection reasons that go to the teacher."}
    )
    teacher_final_wait: float = option(60.0, "Seconds to wait for teacher calls in flight when training ends.")
    log_samples: bool = option(False, "Send sample text to Weights & Biases.")

    def check_curation(self) -> None:
        self.check_teacher()
        if isinstance(self.reflect_on, str):
            self.reflect_on = [self.reflect_on]
        choices = [("curation_mode", self.curation_mode, MODES), ("selection_policy", self.selection_policy, POLICIES)]
        for name, value, allowed in choices + [("reflect_on", each, REFLECTABLE_REASONS) for each in self.reflect_on]:
            if value not in allowed:
                raise ValueError(f"`{name}` can't be {value!r}. Choose from: {', '.join(allowed)}.")
        if not (isinstance(self.keep_ratio, int | float) and 0 < self.keep_ratio <= 1):
            raise ValueError(f"`keep_ratio` must be above 0 and at most 1, not {self.keep_ratio!r}. A half is 0.5.")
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
        return 1.0 if self.curation_mode == "reweight" else self.keep_ratio

    def changed(self) -> dict[str, Any]:
        defaults = vars(CurationOptions())
        return {name: getattr(self, name) for name in defaults if getattr(self, name) != defaults[name]}
