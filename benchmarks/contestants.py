"""We and our peers. Each contestant loads its own model, which isn't timed."""

import json
import math
import resource
import subprocess
import time
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import common
import pools
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

import srt
from srt.kernels.tree import TokenTree
from srt.scoring.scores import REVERSE_REQUEST
from srt.training.passes import Leeway

# The fastest of the settings that `speed.py --only tuning` tries.
TUNED = {"packing": True, "per_device_train_batch_size": 1}


def clock():
    """Processor time for one CPU thread, which other work on the machine disturbs less. Otherwise wall time."""
    if common.DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.process_time() if common.DEVICE == "cpu" and torch.get_num_threads() == 1 else time.monotonic()


def peak_megabytes():
    if common.DEVICE == "cuda":
        return torch.cuda.max_memory_reserved() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def cost(started):
    return {"seconds": clock() - started, "megabytes": peak_megabytes()}


class Stopwatch(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(clock())

    @property
    def steps(self):
        """The seconds of each step but the first, which also warms up."""
        return [end - start for start, end in pairwise(self.ends)]


def sft_config(**changes):
    settings = common.settings(**changes)
    if "activation_checkpointing" not in SFTConfig.__dataclass_fields__:  # before transformers 5.23
        settings["gradient_checkpointing"] = settings.pop("activation_checkpointing")
    return SFTConfig(**settings)


def forcing_pass(ours):
    """Inside, srt trains with its own pass or with TRL's, whichever the device would have had."""
    found = Leeway.of
    return patch.object(Leeway, "of", lambda *given: replace(found(*given), may_replace=ours))


def our_scores(rows, name, ifd_only=False, four_bit=False):
    model, tokenizer, trees, build = common.student(name, four_bit), common.tokenizer(name), [], TokenTree.build
    started = clock()
    with patch.object(TokenTree, "build", lambda *given: trees.append(build(*given)) or trees[-1]):
        srt.score(model, rows, tokenizer, ifd_only=ifd_only)
    result = cost(started)
    return result | {"gigaflops": useful_flops(model, trees) / 1e9 / result["seconds"]}


def useful_flops(model, trees):
    """Of the tokens and predictions that the scores need. Filler, and attention to masked pairs, don't count."""
    config = model.config
    body = sum(each.in_features * each.out_features for each in model.model.modules() if hasattr(each, "in_features"))
    tokens = sum(int(tree.depth.count_nonzero()) for tree in trees)
    pairs = sum(int(tree.depth.sum()) for tree in trees)
    predictions = sum(len({int(place) for answer in tree.answers for place in answer}) for tree in trees)
    attention = 2 * pairs * config.hidden_size * config.num_hidden_layers
    return 2 * (tokens * body + predictions * config.hidden_size * config.vocab_size + attention)


def matmul_rate(*_):
    left, right = torch.randn(2, 2048, 2048, dtype=common.DTYPE, device=common.DEVICE)
    left @ right
    started = clock()
    for _ in range(20):
        left @ right
    result = cost(started)
    return result | {"gigaflops": 20 * 2 * 2048**3 / 1e9 / result["seconds"]}


def data_juicer(rows, name, python):
    dtype = str(common.DTYPE).removeprefix("torch.")
    job = json.dumps({"model": name, "dtype": dtype, "rows": common.completions(rows).to_list()})
    script = Path(__file__).with_name("data_juicer_peer.py")
    output = subprocess.run([python, script], input=job, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


@torch.no_grad()
def four_losses(model, tokenizer, row):
    """The plain computation: the answer given the prompt and alone, then the same for the instruction."""

    def loss(context, target):
        ids = torch.tensor([context + target], device=model.device)
        return model(ids, labels=torch.tensor([[-100] * len(context) + target], device=model.device)).loss.item()

    texts = [common.PROMPT.format(pools.prompt_of(row)), pools.prompt_of(row), row["output"], REVERSE_REQUEST]
    prompt, x, y, request = tokenizer(texts, add_special_tokens=False)["input_ids"]
    start = [tokenizer.eos_token_id]
    return loss(prompt, y), loss(start, y), loss(start + y + request, x), loss(start, x)


def _four_passes(model, tokenizer, row):
    answer, answer_alone, instruction, instruction_alone = four_losses(model, tokenizer, row)
    return math.exp(answer - answer_alone), math.exp(instruction - instruction_alone)


def four_pass_scores(rows, name, four_bit=False):
    model, tokenizer = common.student(name, four_bit), common.tokenizer(name)
    started = clock()
    for row in rows:
        _four_passes(model, tokenizer, row)
    return cost(started)


def training(rows, name, door, four_bit=False, shape=None, our_pass=None, **changes):
    """`door` is "sft", "trainer" or "score first". `shape` swaps in random weights of another shape."""
    tokenizer = common.tokenizer(name)
    model = (
        common.student(name, four_bit)
        if shape is None
        else AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=common.DTYPE)
    )
    options = {key: changes.pop(key) for key in ("keep_ratio", "curation_mode", "drop_duplicates") if key in changes}
    started = clock()
    if door == "score first":
        ranked = sorted(rows, key=lambda row: (max(scores := _four_passes(model, tokenizer, row)) >= 1, -scores[0]))
        rows = ranked[: round(len(rows) * options.pop("keep_ratio"))]
    data = rows if "messages" in rows[0] else common.completions(rows)
    parts = {"train_dataset": data, "processing_class": tokenizer, "peft_config": common.lora()}
    trainer = (srt.SRTTrainer if door == "trainer" else SFTTrainer)(model, sft_config(**changes), **parts, **options)
    trainer.add_callback(watch := Stopwatch())
    with nullcontext() if our_pass is None else forcing_pass(our_pass):
        trainer.train()
    result = cost(started) | {"steady_seconds": mean(watch.steps) * len(watch.ends)}
    if door == "trainer":
        result["rows_trained"] = sum(step["rows_trained"] for step in common.log(trainer, "steps"))
    return result
