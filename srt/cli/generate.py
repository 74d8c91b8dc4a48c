"""Answer instructions, in AlpacaEval's format or MT-Bench's. Run it again to resume."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from srt.cli.flags import add_data_and_model, add_flag, positive
from srt.cli.inputs import beside, read_columns, read_data
from srt.cli.precision import add_4bit


def add_flags(parser: ArgumentParser) -> None:
    add_data_and_model(parser)
    add_4bit(parser)
    add_flag(parser, "output", "A .json file for AlpacaEval, or .jsonl for MT-Bench.", type=Path, required=True)
    add_flag(parser, "name", "What the output calls the model. By default, the last part of --model.")
    add_flag(parser, "prompt_template", "For a model trained in a format of your own: a text with {instruction}.")
    add_flag(parser, "max_new_tokens", "The longest answer (default: %(default)s).", type=positive, default=1024)
    add_flag(parser, "batch_size", "Answers written at once (default: %(default)s).", type=positive, default=16)


def run(flags: Namespace) -> None:
    from srt.data.files import check_output, write_rows

    check_output(flags.output, flags.data)
    data = read_data(flags)
    from srt.evaluation.answers import Answerer
    from srt.evaluation.formats import task_for

    task = task_for(data, read_columns(flags), flags.output)
    progress = beside(flags.output, "progress.sqlite")
    with Answerer(
        flags.model,
        flags.dtype,
        progress,
        flags.max_new_tokens,
        flags.batch_size,
        template=flags.prompt_template,
        load_in_4bit=flags.load_in_4bit,
    ) as answerer:
        write_rows(task(answerer, flags.name or Path(flags.model).resolve().name), flags.output)
    print(flags.output)
