"""Each option, declared once. Standard library only, so that the command line starts at once."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Self

MODES = ("filter", "reweight", "observe")
POLICIES = ("calibrated", "top_ifd", "random")
REFLECTABLE_REASONS = ("misaligned", "outranked", "too_easy", "too_hard", "infeasible")


def option(default: Any, help: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


class _Options:
    @classmethod
    def read_from(cls, source: object, **overrides: Any) -> Self:
        """Take these options from an object that has some of them, such as a config or parsed flags."""
        names = [each.name for each in fields(cls)]  # type: ignore[arg-type]
        if unknown := sorted(overrides.keys() - set(names)):
            raise TypeError(f"Unknown curation option: {', '.join(unknown)}. The options are: {', '.join(names)}.")
        return cls(**{name: getattr(source, name) for name in names if hasattr(source, name)} | overrides)


@dataclass
class ColumnOptions(_Options):
    instruction_column: str | None = option(None, "The column with the instruction, if it isn't recognised.")
    input_column: str | None = option(None, "The column with the instruction's input, if it isn't recognised.")
    response_column: str | None = option(None, "The column with the answer, if it isn't recognised.")
    response_marker: str | None = option(None, "For rows that are one text: the string that the answer follows.")


@dataclass
class TeacherOptions(_Options):
    teacher_model: str | None = option(None, "A transformers model to run here, or a model at `teacher_base_url`.")
    teacher_base_url: str | None = option(None, "An OpenAI-compatible server. Its key comes from SRT_TEACHER_API_KEY.")
    teacher_max_calls: int = option(1000, "The most teacher calls to make, over all ranks and resumes.")
    teacher_max_tokens: int = option(1024, "The longest reply to ask for.")
    teacher_concurrency: int = option(8, "Calls in flight at once, or a local teacher's batch size.")
    teacher_cache: str | None = option(None, "The SQLite file of replies. Runs that name the same file share them.")

    def check_teacher(self) -> None:
        if self.teacher_base_url and not self.teacher_model:
            raise ValueError("`teacher_base_url` needs `teacher_model`: the model's name on that server.")
        if "@" in (self.teacher_base_url or "") or "?" in (self.teacher_base_url or ""):
            raise ValueError(
                "`teacher_base_url` is logged, so it can't hold a login or query. Use SRT_TEACHER_API_KEY."
            )
        for name, least in (("teacher_max_calls", 0), ("teacher_max_tokens", 1), ("teacher_concurrency", 1)):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < least:
                raise ValueError(f"`{name}` must be a whole number, {least} or more, not {getattr(self, name)!r}.")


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
