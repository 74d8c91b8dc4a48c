"""Whether a scored rewrite replaces its row. Training and `srt recycle` both decide here."""

from srt.data.sample import OK
from srt.reflection.protocol import Phase, Verdict
from srt.scoring.scores import Scores


def judge(
    phase: Phase, old: Scores, new: Scores, margin: float, *, corrects: bool = False, passes_checks: bool = True
) -> Verdict:
    """The student's verdict on a rewrite.

    Args:
        phase: The side that was rewritten. A new instruction must raise IFD, and a new answer must lower r-IFD.
        old: The row's scores, under the same weights as `new`.
        new: The rewrite's scores.
        margin: The relative change that rounding alone could make, which a winner must exceed.
        corrects: Whether the teacher says that the old answer is wrong.
        passes_checks: Whether the rewrite passes the checks that any row must.
    """
    if new.status != OK:
        return Verdict.UNUSABLE
    if not passes_checks:
        return Verdict.MISALIGNED
    # The scores can't tell a right answer from a wrong one, and an empty answer has none to beat.
    if corrects or old.ifd is None:
        return Verdict.ACCEPTED
    higher, lower = (new.ifd, old.ifd) if phase == Phase.INSTRUCTION else (old.rifd, new.rifd)
    wins = higher is not None and lower is not None and higher > lower * (1 + margin)
    return Verdict.ACCEPTED if wins else Verdict.NOT_IMPROVED
