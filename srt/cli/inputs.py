"""From parsed flags to what a command works on."""

from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from srt.options import ColumnOptions, TeacherOptions

if TYPE_CHECKING:
    from datasets import Dataset

    from srt.data.outputs import Output

RUN_AGAIN = "Run the same command again, with a higher --teacher_max_calls if that ran out. No reply is paid for twice."


def read_columns(flags: Namespace) -> ColumnOptions:
    return ColumnOptions.read_from(flags)


def read_data(flags: Namespace) -> "Dataset":
    from srt.console import say
    from srt.data.columns import describe_data
    from srt.data.files import whole_dataset
    from srt.data.tables import preview

    data = whole_dataset(flags.data, read_columns(flags), flags.split)
    if reading := describe_data(preview(data), read_columns(flags), reads_answers=flags.command != "generate"):
        say(reading)
    return data


def claim_output(flags: Namespace, *inputs: str | Path, model: str | None = None) -> "Output":
    """The place for a command's rows. It is refused now if writing there would destroy anything.

    With `model`, another model's output counts as another command's.
    """
    from srt.data.files import check_output
    from srt.data.outputs import Output

    check_output(flags.output, *inputs)
    subjects = (str(Path(each).resolve()) for each in (*inputs, model) if each)
    return Output(flags.output, (flags.command, *subjects), flags.overwrite)


def read_teacher(flags: Namespace) -> TeacherOptions:
    options = TeacherOptions.read_from(flags)
    options.check_teacher()
    if not options.teacher_model:
        raise ValueError("Name a teacher with --teacher_model, and its server, if any, with --teacher_base_url.")
    return options


def beside(path: Path, ending: str) -> Path:
    return path.with_name(f"{path.name}.{ending}")


def listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
