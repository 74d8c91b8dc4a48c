"""What training would decide about each row of a data set, asked of a student that stays as it is."""

import random

import pyarrow as pa
from datasets import Dataset
from tqdm import tqdm

from srt.console import warn
from srt.curation.examiner import Depth, Examiner
from srt.data.sample import Row
from srt.data.survey import spread_positions
from srt.data.tables import rows_at
from srt.options import CurationOptions, Reason
from srt.reporting.records import verdict_of
from srt.scoring.dataset import SCORE_TYPES, Assessor
from srt.scoring.reference import Reference
from srt.scoring.scores import Scorer
from srt.selection.repeats import Repeats
from srt.selection.selector import Selector

_CALIBRATION_ROWS, _ROWS_AT_ONCE = 512, 32
_SEED = 0


class VerdictAssessor(Assessor):
    """The checks are calibrated once, on rows from all over the data, and learn nothing from the rows that they judge.

    So the first rows are judged as well as the last, and an interruption changes no verdict.
    """

    types = (
        SCORE_TYPES
        | dict.fromkeys(("reason", "cause"), pa.string())
        | dict.fromkeys(("evidence", "junk_probability", "doubt"), pa.float64())
        | {"duplicate_of": pa.int64()}
    )

    def __init__(self, scorer: Scorer, ifd_only: bool, dataset: Dataset) -> None:
        super().__init__(scorer, ifd_only)
        positions = spread_positions(len(dataset), _CALIBRATION_ROWS)
        reference = Reference(scorer.encoder.encode(rows_at(dataset, positions), positions), scorer.encoder)
        self.repeats = Repeats(reference.samples)
        self.selector = Selector(CurationOptions(), None, (), self.repeats, packs=False)
        self.examiner = Examiner(scorer, reference, Depth.WHOLE, is_exact=not ifd_only, checks=True)
        self.examiner.load_state_dict(_calibrated(scorer, reference).state_dict())

    def assess(self, start: int, rows: list[Row]) -> list[Row]:
        candidates = self.examiner.begin(self.samples(start, rows), step=start + 1, seed=_SEED)
        scores = super().assess(start, rows) if self.ifd_only else [vars(each.scores) for each in candidates]
        return [own | verdict_of(each) for own, each in zip(scores, self.selector.screen(candidates), strict=True)]

    def pass_over(self, start: int, rows: list[Row], found: list[Row]) -> None:
        for sample, verdict in zip(self.samples(start, rows), found, strict=True):
            if Reason(verdict["reason"]).is_kept and verdict["duplicate_of"] is None:
                self.repeats.add(sample)


def _calibrated(scorer: Scorer, reference: Reference) -> Examiner:
    """An examiner that has been through the reference rows, as a run's has been through its recent ones."""
    examiner = Examiner(scorer, reference, Depth.WHOLE, is_exact=False, checks=True)
    samples = random.Random(_SEED).sample(reference.samples, len(reference.samples))
    for step, start in enumerate(tqdm(range(0, len(samples), _ROWS_AT_ONCE), "Calibrating the checks"), 1):
        examiner.remember(examiner.begin(samples[start : start + _ROWS_AT_ONCE], step, _SEED))
    if not examiner.gate.is_active:
        warn("The model can't tell this data's rows from mismatched pairs, so only echoes and loops will be found.")
    return examiner
