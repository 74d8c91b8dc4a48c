"""Settings that depend on the machine."""

import os
from contextlib import suppress
from enum import StrEnum

import psutil
import torch

from srt.devices import cpu_has_bf16


class Precision(StrEnum):
    """By the name of its dtype."""

    BF16 = "bfloat16"
    FP16 = "float16"
    FP32 = "float32"


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def fastest_precision(on_cpu: bool) -> Precision:
    """The launcher's, if it names one. Otherwise bf16 only where it is native: emulated, it is many times slower."""
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launched in ("bf16", "fp16"):
        return Precision[launched.upper()]
    if on_cpu:
        return Precision.BF16 if cpu_has_bf16() else Precision.FP32
    if torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False):
        return Precision.FP16
    return Precision.BF16


def train_in_float32(model: torch.nn.Module) -> None:
    """fp16's loss scaler refuses half-precision gradients."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def use_every_core() -> None:
    """`accelerate launch` leaves a process one thread. Undo that on a CPU, unless the user chose the number."""
    if has_accelerator() or os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_DYNAMO_BACKEND" not in os.environ:
        return
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        if "OMP_NUM_THREADS" not in launcher.environ() and "threads_per_process" not in str(launcher.cmdline()).replace(
            "-", "_"
        ):
            cores = psutil.cpu_count(logical=False) or 1
            torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
