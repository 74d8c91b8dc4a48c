"""Say which of two runs or models does better on held-out data, and what each run spent."""

from argparse import ArgumentParser, Namespace

from srt.cli.flags import add_4bit, add_dtype, add_flag, add_max_length, add_options, add_output, positive
from srt.cli.inputs import claim_output, read_columns, read_data
from srt.options import ColumnOptions


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="A run's output_dir, or a model or LoRA adapter: a folder or a Hub id.")
    parser.add_argument("b", metavar="B", help="The one to compare it with.")
    add_flag(parser, "data", "Rows that neither was trained on: a file, a saved data set or a Hub id.", required=True)
    add_flag(parser, "split", "Of a data set that has several (default: %(default)s).", default="test")
    add_flag(parser, "group_by", "Also compare within each value of this column.")
    add_output(parser, "Also write the comparison to this .json file.")
    add_flag(parser, "max_new_tokens", "The longest answer (default: %(default)s).", type=positive, default=128)
    add_flag(parser, "batch_size", "Answers written at once (default: %(default)s).", type=positive, default=16)
    add_max_length(parser)
    add_dtype(parser)
    add_4bit(parser)
    add_options(parser, ColumnOptions)


def run(flags: Namespace) -> None:
    if flags.output and flags.output.suffix != ".json":
        raise ValueError("The comparison is written as JSON, so end --output in .json.")
    output = claim_output(flags, flags.data) if flags.output else None
    data = read_data(flags)
    from srt.evaluation.comparison import Examiner

    settings = ("dtype", "load_in_4bit", "max_length", "max_new_tokens", "batch_size")
    examiner = Examiner(data, read_columns(flags), **{name: getattr(flags, name) for name in settings})
    comparison = examiner.compare(flags.a, flags.b, flags.group_by)
    comparison.show()
    if output:
        comparison.save(output.path)
        output.sign()
