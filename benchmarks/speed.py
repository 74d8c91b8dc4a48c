"""Our speed and memory beside each peer's: the same model, dtype and rows, interleaved. It uses a GPU if there is one.

Each contestant has a process of its own. With OMP_NUM_THREADS=1 on a CPU, seconds are processor time.

python benchmarks/speed.py DATA [--data_juicer PYTHON] [--only RACE ...] [--rounds N] [--model NAME]
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median

import common
import contestants
import pools
from contestants import TUNED, training

SFT_DEFAULTS = {"activation_checkpointing": True, "max_length": 1024}
SMALL_SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}


def races(flags):
    """Each race's rows and contestants. Ratios are against the first contestant."""
    alpaca, wizardlm = (pools.source_rows(flags.data, name) for name in ("alpaca", "wizardlm"))
    alpaca = alpaca[5000:]
    ours, sft = partial(training, door="trainer"), partial(training, door="sft")

    peer = {"Data-Juicer": partial(contestants.data_juicer, python=flags.data_juicer)} if flags.data_juicer else {}
    yield "ifd", alpaca[:96], {"srt": partial(contestants.our_scores, ifd_only=True), **peer}
    scorers = {
        "srt": contestants.our_scores,
        "four passes": contestants.four_pass_scores,
        "matmul": contestants.matmul_rate,
    }
    yield "scores", alpaca[:96], scorers
    yield "scores-wizardlm", wizardlm[:12], scorers
    yield (
        "tuning",
        alpaca[:32],
        {
            "padded": sft,
            "padding-free": partial(sft, padding_free=True, max_length=None),
            "length-grouped": partial(sft, train_sampling_strategy="group_by_length"),
            "packed, 2 of 512": partial(sft, packing=True, per_device_train_batch_size=2),
            "packed, 1 of 512": partial(sft, packing=True, per_device_train_batch_size=1),
        },
    )
    off = partial(ours, curation_mode="off")
    trainers = {
        "off": off,
        "off, with TRL's pass": partial(off, our_pass=False),
        "SFTTrainer, tuned": partial(sft, **TUNED),
        "SFTTrainer, defaults": partial(sft, **SFT_DEFAULTS),
    }
    yield "lora", alpaca[:96], trainers
    yield "4-bit", alpaca[:96], {name: partial(run, four_bit=True) for name, run in trainers.items()}
    yield (
        "quarter",
        alpaca[:160],
        {
            "off, all rows": off,
            "off, a random quarter": partial(off, keep_ratio=0.25),
            "a curated quarter": partial(ours, keep_ratio=0.25),
            "four passes, then SFTTrainer": partial(training, door="score first", keep_ratio=0.25, **TUNED),
        },
    )
    long_rows = [
        pools.row(wizardlm[n]["instruction"], " ".join(row["output"] for row in wizardlm[n : n + 30]))
        for n in range(0, 120, 30)
    ]
    wide = {
        "shape": SMALL_SHAPE | {"vocab_size": 150_000, "max_position_embeddings": 4096},
        "max_length": 4096,
        "per_device_train_batch_size": 1,
    }
    yield (
        "memory",
        long_rows,
        {"off": partial(off, **wide), "srt": partial(ours, **wide), "SFTTrainer": partial(sft, **wide)},
    )


def alone(run, rows, model):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["srt.trainer", "srt.callback"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(run, rows, model).result()


def print_race(race, rounds):
    first, lines = next(iter(rounds[0])), []
    for name in rounds[0]:
        middle = {key: median(each[name][key] for each in rounds) for key in rounds[0][name]}
        ratio = median(each[name]["seconds"] / each[first]["seconds"] for each in rounds)
        seconds, megabytes = middle.pop("seconds"), middle.pop("megabytes")
        others = ", ".join(f"{key} {value:.4g}" for key, value in middle.items())
        lines.append([name, f"{seconds:.1f}", f"{ratio:.2f}", round(megabytes), others])
    common.table([race, "Seconds", "Ratio", "Peak MB", "Also"], lines)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--data_juicer", help="The Python of an environment with py-data-juicer and aiohttp.")
    parser.add_argument("--only", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default=common.STUDENT)
    flags = parser.parse_args()
    results = common.Results(flags.results / "speed")
    for race, rows, entries in races(flags):
        if not flags.only or race in flags.only:

            def one_round(rows=rows, entries=entries):
                return {name: alone(run, rows, flags.model) for name, run in entries.items()}

            print_race(race, [results.measure(f"{race}-{number}", one_round) for number in range(flags.rounds)])
