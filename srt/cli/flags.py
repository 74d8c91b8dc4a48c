"""Each command's flags. Nothing heavy is imported here, so that `--help` answers at once."""

from argparse import ArgumentParser
from dataclasses import fields
from pathlib import Path
from typing import Any

from srt.options import ColumnOptions, TeacherOptions


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="srt", description="Score, curate and evaluate instruction data.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add_flags in (score, recycle, export, report, perplexity, generate, judge):
        add_flags(commands.add_parser(add_flags.__name__, help=add_flags.__doc__, description=add_flags.__doc__))
    return parser


def score(parser: ArgumentParser) -> None:
    """Add exact IFD and r-IFD to every row of a data set."""
    _data_and_model(parser)
    _flag(parser, "output", "The file to write. Its suffix sets the format.", type=Path, required=True)
    _flag(parser, "ifd_only", "Skip r-IFD, which is faster.", action="store_true")
    _flag(parser, "column_prefix", "Put this before each score column's name.", default="")
    _flag(parser, "scoring_token_budget", "Tokens in one pass. By default, set by the device.", type=_positive)
    _max_length(parser)


def recycle(parser: ArgumentParser) -> None:
    """Rewrite a data set with a teacher and a frozen student, as the paper does. Run it again to resume."""
    _data_and_model(parser)
    _flag(parser, "output", "The file to write. Its suffix sets the format.", type=Path, required=True)
    _max_length(parser)
    _options(parser, TeacherOptions)


def export(parser: ArgumentParser) -> None:
    """Write the rows that a run kept, with its accepted rewrites."""
    parser.add_argument("run", type=Path, help="A run's output_dir.")
    _flag(parser, "output", "The file to write. By default, in RUN/curation and in the input's format.", type=Path)
    _flag(parser, "rejected", "Write the rejected rows and their reasons instead.", action="store_true")
    _flag(parser, "column_prefix", "Put this before each added column's name.", default="curation_")


def report(parser: ArgumentParser) -> None:
    """Write one HTML page about a run, or about the output of `srt score`."""
    parser.add_argument("run", type=Path, help="A run's output_dir, or a scored file.")
    _flag(parser, "output", "The page to write. By default, beside what it reports on.", type=Path)


def perplexity(parser: ArgumentParser) -> None:
    """Compare models by how well they predict a data set's answers."""
    _data_and_model(parser, action="append")
    _max_length(parser)


def generate(parser: ArgumentParser) -> None:
    """Answer instructions, in AlpacaEval's format or MT-Bench's. Run it again to resume."""
    _data_and_model(parser)
    _flag(parser, "output", "A .json file for AlpacaEval, or .jsonl for MT-Bench.", type=Path, required=True)
    _flag(parser, "name", "What the output calls the model. By default, the last part of --model.")
    _flag(parser, "prompt_template", "For a model trained with a format of your own: a text with {instruction} in it.")
    _flag(parser, "max_new_tokens", "The longest answer (default: %(default)s).", type=_positive, default=1024)
    _flag(parser, "batch_size", "Answers written at once (default: %(default)s).", type=_positive, default=16)


def judge(parser: ArgumentParser) -> None:
    """Have a teacher compare two sets of answers, pair by pair and in both orders."""
    parser.add_argument("a", type=Path, help="One model's answers, with `instruction` and `output`.")
    parser.add_argument("b", type=Path, help="The other's answers to the same instructions.")
    _flag(parser, "output", "Also write each pair's outcome to this file.", type=Path)
    _options(parser, TeacherOptions)


def _data_and_model(parser: ArgumentParser, **model_settings: Any) -> None:
    parser.add_argument("data", help="A JSON, JSON Lines, CSV, TSV or Parquet file, a saved data set or a Hub id.")
    _flag(parser, "model", "A model or LoRA adapter: a folder or a Hub id.", required=True, **model_settings)
    dtypes = ("auto", "float32", "bfloat16", "float16")
    _flag(parser, "dtype", "By default, the one that the model was saved in.", default="auto", choices=dtypes)
    _flag(parser, "split", "Of a data set that has several (default: %(default)s).", default="train")
    _options(parser, ColumnOptions)


def _max_length(parser: ArgumentParser) -> None:
    _flag(parser, "max_length", "The most tokens of a row to read. By default, the model's context.", type=_positive)


def _options(parser: ArgumentParser, options: type) -> None:
    for each in fields(options):
        _flag(parser, each.name, each.metadata["help"], default=each.default, type=int if each.type is int else str)


def _flag(parser: ArgumentParser, name: str, help: str, **settings: Any) -> None:
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    parser.add_argument(*spellings, help=help, **settings)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


_positive.__name__ = "positive number"  # argparse quotes it in its error
