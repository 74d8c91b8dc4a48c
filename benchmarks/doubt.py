"""Whether the doubt that orders the teacher's queue finds answers that are fluent but wrong. The student is frozen.

OMP_NUM_THREADS=1 python benchmarks/doubt.py DATA
"""

import common
import real_pools
from scipy.stats import mannwhitneyu

import srt

ROWS = {"HuggingFaceTB/SmolLM2-135M": 200, "HuggingFaceTB/SmolLM2-1.7B-Instruct": 80}


def auroc(data, source, model):
    rows = real_pools.judged_answers(data, source)[: ROWS[model]]
    scored = srt.score(model, rows, ifd_only=True, verdicts=True).to_pandas()
    wrong, right = (scored[(scored["kind"] != "ok") == is_wrong] for is_wrong in (True, False))
    result = {
        name: mannwhitneyu(wrong[name], right[name])[0] / len(wrong) / len(right)
        for name in ("doubt", "response_tokens")
    }
    return result | {"rejected": [int((each["reason"] == "misaligned").sum()) for each in (wrong, right)]}


if __name__ == "__main__":
    flags = common.parser(__doc__).parse_args()
    results = common.Results(flags.results / "doubt")
    for model in ROWS:
        for source in ("gsm8k", "halueval"):
            name = f"{source}.{model.partition('/')[2]}"
            print(name, results.measure(name, auroc, flags.data, source, model))
