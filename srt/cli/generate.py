"""Answer instructions, in AlpacaEval's format or MT-Bench's. Run it again to resume."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from srt.cli.flags import add_4bit, add_data_and_model, add_flag, add_output, positive
from srt.cli.inputs import beside, claim_output, read_columns, read_data


def add_flags(parser: ArgumentParser) -> None:
    add_data_and_model(parser)
    add_4bit(parser)
    add_output(parser, "A .json file for AlpacaEval, or .jsonl for MT-Bench.", required=True)
    add_flag(parser, "name", "What the output calls the model. By default, the last part of --model.")
    add_flag(parser, "prompt_template", "For a model trained in a format of your own: a text with {instruction}.")
    add_flag(parser, "max_new_tokens", "The longest answer (default: %(default)s).", type=positive, default=1024)
    add_flag(parser, "batch_size", "Answers written at once (default: %(default)s).", type=positive, default=16)


def run(flags: Namespace) -> None:
    output = claim_output(flags, flags.data, model=flags.model)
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
        output.write(task(answerer, flags.name or Path(flags.model).resolve().name))
    print(flags.output)
