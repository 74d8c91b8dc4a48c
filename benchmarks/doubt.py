"""Whether the doubt that orders the teacher's queue finds answers that are fluent but wrong. The student is frozen.

    OMP_NUM_THREADS=1 python benchmarks/doubt.py DATA [--model NAME] [--rows N] [--no_checks]

Doubt is the answer's surprise, plus what the checks find. `--no_checks` leaves those out, and takes half the time.
"""

from dataclasses import replace

import common
import real_pools
from datasets import Dataset
from scipy.stats import mannwhitneyu

from srt.curation.examiner import Depth, Examiner, unscored
from srt.options import ColumnOptions
from srt.scoring.dataset import load_scorer
from srt.scoring.reference import Reference

WINDOW = 16


def examined(rows, model, checks):
    """The rows as a run with `suspect` would see them."""
    scorer = load_scorer(model, Dataset.from_list(rows), ColumnOptions())
    samples = scorer.encoder.encode(rows, range(len(rows)))
    reference = Reference(samples, scorer.encoder)
    examiner = Examiner(scorer, reference, Depth.WHOLE, is_exact=False, checks=True)
    for step, start in enumerate(range(0, len(samples), WINDOW), 1):
        window = samples[start : start + WINDOW]
        if checks:
            candidates = examiner.begin(window, step, seed=0)
            examiner.remember(candidates)
            yield from candidates
        else:
            turns = [each[0] for each in reference.turns(window)]
            read = scorer.student.predictions([turn.whole_query for turn in turns])
            for sample, turn in zip(window, turns, strict=True):
                yield replace(unscored(sample), turns=(turn.read(read[turn.whole_query]),))


def measures(rows, model, checks):
    return [
        {
            "is_wrong": each.sample.row["kind"] != "ok",
            "doubt": each.doubt,
            "surprise": each.surprise,
            "length": len(each.sample.response_ids),
        }
        for each in examined(rows, model, checks)
    ]


def auroc(rows, name):
    wrong, right = ([each[name] for each in rows if each["is_wrong"] == is_wrong] for is_wrong in (True, False))
    return mannwhitneyu(wrong, right)[0] / len(wrong) / len(right)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--model", default=common.STUDENT)
    parser.add_argument("--rows", type=int, default=192)
    parser.add_argument("--no_checks", action="store_true")
    flags = parser.parse_args()
    results = common.Results(flags.results / "doubt")
    for source in ("gsm8k", "halueval"):
        rows = real_pools.judged_answers(flags.data, source)[-flags.rows :]
        name = f"{source}.{flags.model.rpartition('/')[2]}.{flags.rows}"
        measured = results.measure(name, measures, rows, flags.model, not flags.no_checks)
        print(name, {each: round(float(auroc(measured, each)), 3) for each in ("doubt", "surprise", "length")})
