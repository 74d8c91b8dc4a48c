"""Fold a run's adapter into its base model, and write a plain transformers model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from srt.cli.flags import add_dtype, add_flag


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="A run's output_dir, one of its checkpoints, or an adapter's Hub id.")
    add_flag(parser, "output", "A new or empty folder, or an earlier merge to replace.", type=Path, required=True)
    add_dtype(parser, "By default the base model's own.")


def run(flags: Namespace) -> None:
    from srt.merging import merge

    merge(flags.run, flags.output, flags.dtype)
    print(flags.output)
