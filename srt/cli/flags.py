"""Flags that several commands share."""

from argparse import ArgumentParser
from dataclasses import fields
from pathlib import Path
from typing import Any

from srt.options import ColumnOptions


def add_data_and_model(parser: ArgumentParser, **model_settings: Any) -> None:
    parser.add_argument("data", help="A JSON, JSON Lines, CSV, TSV or Parquet file, a folder, a glob or a Hub id.")
    add_flag(parser, "model", "A model or LoRA adapter: a folder or a Hub id.", required=True, **model_settings)
    add_dtype(parser)
    add_flag(parser, "split", "Of a data set that has several (default: %(default)s).", default="train")
    add_options(parser, ColumnOptions)


def add_output(parser: ArgumentParser, help: str, required: bool = False) -> None:
    add_flag(parser, "output", help, type=Path, required=required)
    add_flag(parser, "overwrite", "Replace the output even if this command didn't write it.", action="store_true")


def add_dtype(
    parser: ArgumentParser, default_is: str = "By default the model's own, or float32 on a CPU without bf16."
) -> None:
    dtypes = ("auto", "float32", "bfloat16", "float16")
    add_flag(parser, "dtype", default_is, default="auto", choices=dtypes)


def add_4bit(parser: ArgumentParser) -> None:
    add_flag(parser, "load_in_4bit", "Quantize the weights to NF4, as the recipes do.", action="store_true")


def add_max_length(parser: ArgumentParser) -> None:
    add_flag(parser, "max_length", "The most tokens of a row to read. By default, the model's context.", type=positive)


def add_options(parser: ArgumentParser, options: type) -> None:
    for each in fields(options):
        add_flag(parser, each.name, each.metadata["help"], default=each.default, type=int if each.type is int else str)


def add_flag(parser: ArgumentParser, name: str, help: str, **settings: Any) -> None:
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    parser.add_argument(*spellings, help=help, **settings)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


positive.__name__ = "positive number"  # argparse quotes it in its error
