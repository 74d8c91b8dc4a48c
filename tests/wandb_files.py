"""Reading an offline W&B run, which is a log of protocol buffers in 32 KiB blocks."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


def records(run):
    content, position, pending = next(run.glob("*.wandb")).read_bytes(), HEADER, b""
    while position + HEADER <= len(content):
        if (left := -position % BLOCK) and left < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(pending)
            pending = b""


def history(run):
    return [
        {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in records(run)
        if record.HasField("history")
    ]


def table(run, name):
    content = json.loads(max(run.glob(f"files/media/table/{name}*")).read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]
