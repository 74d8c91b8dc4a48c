"""Data-Juicer's IFD, run by the Python of its own environment. It reads a job from stdin and prints its cost."""

import json
import resource
import sys
import time

import torch
from data_juicer.ops.filter.instruction_following_difficulty_filter import InstructionFollowingDifficultyFilter
from data_juicer.utils.constant import Fields

job = json.load(sys.stdin)
operator = InstructionFollowingDifficultyFilter(
    hf_model=job["model"],
    model_params={"dtype": job["dtype"]},
    query_template="{prompt}",
    response_template="{completion}",
)
operator.compute_stats_single({"prompt": "Load the model.", "completion": "It is loaded.", Fields.stats: {}})
clock = time.process_time if torch.get_num_threads() == 1 else time.monotonic  # as the other contestants are timed
started = clock()
for row in job["rows"]:
    operator.compute_stats_single(row | {Fields.stats: {}})
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps({"seconds": clock() - started, "megabytes": megabytes}))
