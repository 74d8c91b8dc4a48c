"""We and our peers. Each contestant runs in a process of its own, and loading the model isn't timed."""

import json
import math
import resource
import subprocess
import time
from pathlib import Path
from unittest.mock import patch

import common
import pools
import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from trl import SFTConfig, SFTTrainer

import srt
from srt.kernels.tree import TokenTree
from srt.scoring.scores import REVERSE_REQUEST

# The fastest of the settings that `speed.py --only tuning` tries.
TUNED = {"packing": True, "per_device_train_batch_size": 1}


def cost(started, **more):
    if common.DEVICE == "cuda":
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated() / 2**20
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": time.monotonic() - started, "megabytes": peak, **more}


def our_scores(rows, name, ifd_only=False, four_bit=False):
    model, tokenizer, trees, build = common.student(name, four_bit), common.tokenizer(name), [], TokenTree.build
    started = time.monotonic()
    with patch.object(TokenTree, "build", lambda *given: trees.append(build(*given)) or trees[-1]):
        srt.score(model, rows, tokenizer, ifd_only=ifd_only)
    return cost(started, gigaflops=useful_flops(model, trees) / 1e9 / (time.monotonic() - started))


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
    left, right = torch.randn(2, 2048, 2048, dtype=torch.bfloat16, device=common.DEVICE)
    left @ right
    started = time.monotonic()
    for _ in range(100):
        left @ right
    result = cost(started)
    return result | {"gigaflops": 100 * 2 * 2048**3 / 1e9 / result["seconds"]}


def data_juicer(rows, name, python):
    job = json.dumps({"model": name, "rows": common.completions(rows).to_list()})
    script = Path(__file__).with_name("data_juicer_peer.py")
    output = subprocess.run([python, script], input=job, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


@torch.no_grad()
def _four_passes(model, tokenizer, row):
    def loss(context, target):
        ids = torch.tensor([context + target], device=model.device)
        return model(ids, labels=torch.tensor([[-100] * len(context) + target], device=model.device)).loss.item()

    texts = [common.PROMPT.format(pools.prompt_of(row)), pools.prompt_of(row), row["output"], REVERSE_REQUEST]
    prompt, x, y, request = tokenizer(texts, add_special_tokens=False)["input_ids"]
    start = [tokenizer.eos_token_id]
    return math.exp(loss(prompt, y) - loss(start, y)), math.exp(loss(start + y + request, x) - loss(start, x))


def four_pass_scores(rows, name, four_bit=False):
    model, tokenizer = common.student(name, four_bit), common.tokenizer(name)
    started = time.monotonic()
    for row in rows:
        _four_passes(model, tokenizer, row)
    return cost(started)


def training(rows, name, door, four_bit=False, evaluate_on=None, shape=None, **changes):
    """`door` is "sft", "trainer", "callback" or "score first". `shape` swaps in random weights of another shape."""
    tokenizer = common.tokenizer(name)
    model = (
        common.student(name, four_bit)
        if shape is None
        else AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.bfloat16)
    )
    options = {option: changes.pop(option) for option in ("keep_ratio", "curation_mode") if option in changes}
    started = time.monotonic()
    if door == "score first":
        ranked = sorted(rows, key=lambda row: (max(scores := _four_passes(model, tokenizer, row)) >= 1, -scores[0]))
        rows = ranked[: round(len(rows) * options.pop("keep_ratio"))]
    data, args = common.completions(rows), SFTConfig(**common.settings(**changes))
    parts = {"train_dataset": data, "processing_class": tokenizer, "peft_config": common.lora()}
    trainer = srt.SRTTrainer(model, args, **parts, **options) if door == "trainer" else SFTTrainer(model, args, **parts)
    if door == "callback":
        trainer.add_callback(srt.SRTCallback(trainer, train_dataset=data, **options))
    trainer.train()
    result = cost(started)
    if door == "trainer":
        steps = common.log(trainer, "steps")
        pool_tokens = sum(map(len, trainer.train_dataset["input_ids"]))
        result["scoring_seconds"] = sum(step["seconds"] for step in steps)
        result["tokens_scored_per_token"] = sum(step["tokens_scored"] for step in steps) / pool_tokens
    return result | (common.held_out_loss(trainer.model, evaluate_on, tokenizer) if evaluate_on else {})
