"""Each cause in plain words."""

from srt.data.sample import Status
from srt.options import Reason
from srt.reporting.grounds import SURPRISING
from srt.selection.checks import CHECKS
from srt.selection.overrides import OVERRIDE

_CHECKS = {str(check.cause): check for check in CHECKS}
_REASONS = {
    Reason.SELECTED: "a check has its doubts",
    Reason.PROTECTED: "`protect_column` keeps it",
    Reason.MISALIGNED: "the answer doesn't fit its instruction",
    Reason.OUTRANKED: "nothing is wrong with it, but other rows ranked higher",
    Reason.TOO_EASY: "its IFD is below `min_ifd`",
    Reason.TOO_HARD: "its IFD is above `max_ifd`",
    Reason.INFEASIBLE: "its r-IFD is too high",
    Reason.VETOED: "the script's `rules` or `policy` ruled it out",
    Reason.DUPLICATE: "it repeats an earlier row",
    Reason.SUSPECT: "it was held for the teacher to review",
    Reason.CORRECTED: "the teacher found the answer wrong",
    Reason.UNSCORABLE: "it can't be read or scored",
}
_STATUSES: dict[str, str] = {
    Status.EXCLUDED: "the data marks it as not to be trained on",
    Status.EMPTY_INSTRUCTION: "the instruction is empty",
    Status.EMPTY_RESPONSE: "the answer is empty",
    Status.EMPTY_TURN: "one of its turns is empty",
    Status.RESPONSE_TRUNCATED: "`max_length` leaves none of the answer",
}


def label(reason: Reason, cause: str | None) -> str:
    """The one word that a row is filed under. Causes such as `priority` and `ifd` say less than their reason."""
    is_telling = reason in (Reason.SELECTED, Reason.PROTECTED, Reason.VETOED, Reason.UNSCORABLE) or cause in _CHECKS
    return cause if cause and is_telling else reason


def meaning(reason: Reason, cause: str | None) -> str:
    if cause == OVERRIDE:
        return f"`overrides_file` marks it to {'keep' if reason.is_kept else 'drop'}"
    if reason == Reason.VETOED:  # a rule's own word may be one of ours
        return _REASONS[reason]
    if cause in _CHECKS:
        return _CHECKS[cause].meaning
    if cause == SURPRISING:
        return "the answer passed the checks, but is less likely than the model expected"
    return _STATUSES.get(cause or "") or _REASONS[Reason.DUPLICATE if cause == Reason.DUPLICATE else reason]


def unit(cause: str | None) -> str:
    """What a cause's evidence counts."""
    if cause in _CHECKS:
        return _CHECKS[cause].unit
    return {"duplicate": "similarity", "ifd": "IFD", "rifd": "r-IFD"}.get(cause or "", cause or "")
