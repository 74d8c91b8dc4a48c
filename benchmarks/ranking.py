"""Whether any way of ranking clean rows beats a random draw, on a quarter of the task mix.

OMP_NUM_THREADS=1 python benchmarks/ranking.py DATA
"""

from collections import Counter, defaultdict
from functools import partial

import common
import numpy as np
import selection


def diversity(rng):
    """Each kind of row in turn."""
    taken = Counter()

    def policy(candidates):
        seen, priorities = Counter(taken), []
        for kind in (each.turns[0].kind for each in candidates):
            seen[kind] += 1
            priorities.append(rng.random() - seen[kind])
        taken.update(candidates[place].turns[0].kind for place in np.argsort(priorities)[-len(candidates) // 4 :])
        return priorities

    return policy


def learnability(rng):
    """Rows whose instruction the student can use, and whose answer it doesn't yet know."""

    def worth(each):
        return max(0, 1 - each.scores.ifd) * min(each.turns[0].losses.sum(), 3)

    return lambda candidates: [1.5 * worth(each) + rng.gumbel() for each in candidates]


def progress(rng):
    """Kinds whose loss is falling fastest."""
    losses = defaultdict(list)

    def policy(candidates):
        for each in candidates:
            losses[each.turns[0].kind].append(each.turns[0].losses.sum())
        recent = [losses[each.turns[0].kind][-24:] for each in candidates]
        fall = [np.log(np.mean(each[: len(each) // 2 + 1]) / np.mean(each[len(each) // 2 :])) for each in recent]
        return (4 * np.array(fall) + rng.gumbel(size=len(fall))).tolist()

    return policy


if __name__ == "__main__":
    flags = common.parser(__doc__).parse_args()
    results, pools = common.Results(flags.results / "ranking"), selection.Pools(flags.data, is_tuning=True)
    settings = selection.TASK_SETTINGS | {"measure": common.exact_match, "keep_ratio": 0.25}
    measured = defaultdict(list)
    for seed in (0, 1):
        policies = {each.__name__: each(np.random.default_rng(seed)) for each in (diversity, learnability, progress)}
        for name, arm in ({"random": selection.OFF} | {name: {"policy": policies[name]} for name in policies}).items():
            run = partial(selection.run, flags.data, partial(pools.tasks, seed), seed, **settings | arm)
            measured[name].append(results.measure(f"{name}.{seed}", run))
    for name, runs in measured.items():
        print(name, np.mean(found := [each["exact_match"] for each in runs]).round(3), np.round(found, 3))
