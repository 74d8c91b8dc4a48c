"""How many of a small teacher's replies hold a rewrite, and whether its verdicts mean anything.

python benchmarks/small_teacher.py DATA [--model NAME] [--local] [--rows N] [--seed N]

Without --local, the model is converted to Q8_0 and served by `llama-server`. That needs the `gguf` package.
"""

import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import common
import pools

from srt import Request, Rewrite
from srt.options import TeacherOptions
from srt.reflection.protocol import Phase
from srt.reflection.teacher import Teacher

sys.path.append(str(Path(__file__).parent.parent / "tests"))

SLOTS = 4


def requests_for(data, count, seed):
    """Alpaca rows. In turn: one for a harder instruction, one with another row's answer, and one with its own."""
    rows = random.Random(seed).sample(pools.source_rows(data, "alpaca"), 2 * count)
    requests = []
    for place, (row, other) in enumerate(zip(rows[:count], rows[count:], strict=True)):
        phase, reason, answer = [
            (Phase.INSTRUCTION, "outranked", row["output"]),
            (Phase.RESPONSE, "misaligned", other["output"]),
            (Phase.RESPONSE, "too_hard", row["output"]),
        ][place % 3]
        messages = pools.as_messages(row | {"output": answer})["messages"]
        requests.append(Request(pools.prompt_of(row), answer, messages, row, place, reason, 1.0, 1.0, phase))
    return requests


def served(name, stack):
    from gguf_file import write_gguf
    from llama_server import llama_server

    file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
    write_gguf(name, file)
    return stack.enter_context(llama_server(file, SLOTS))


def measure(flags):
    requests = requests_for(flags.data, flags.rows, flags.seed)
    with ExitStack() as stack:
        url = None if flags.local else served(flags.model, stack)
        teacher = Teacher(TeacherOptions(flags.model, url, teacher_concurrency=SLOTS))
        calls = stack.enter_context(teacher.open(Path(tempfile.mkdtemp(), "replies.sqlite"), "benchmark"))
        started = time.monotonic()
        replies = dict(calls.answer_all([teacher.question(request) for request in requests]))
        spent = calls.reading() | {"seconds": round(time.monotonic() - started)}
    outcomes = Counter()
    for request in requests:
        read = teacher.read(replies[request.index], request)
        outcome = ("correction" if read.corrects else "rewrite") if isinstance(read, Rewrite) else read
        outcomes[f"{request.reason}: {outcome}"] += 1
    texts = [(request.instruction, request.response, replies[request.index].text) for request in requests]
    return {"outcomes": dict(sorted(outcomes.items())), "spent": spent, "texts": texts}


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--local", action="store_true", help="Run the model in this process.")
    parser.add_argument("--rows", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1, help="Seed 0 was used to write the prompts.")
    flags = parser.parse_args()
    name = f"{Path(flags.model).name} {'local' if flags.local else 'served'} {flags.rows} {flags.seed}"
    result = common.Results(flags.results / "small_teacher").measure(name, measure, flags)
    print(json.dumps({key: result[key] for key in ("outcomes", "spent")}, indent=1))
