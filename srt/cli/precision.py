"""Flags for the precision that a model is loaded in."""

from argparse import ArgumentParser

from srt.cli.flags import add_flag


def add_dtype(parser: ArgumentParser) -> None:
    dtypes = ("auto", "float32", "bfloat16", "float16")
    add_flag(parser, "dtype", "By default, the one that the model was saved in.", default="auto", choices=dtypes)


def add_4bit(parser: ArgumentParser) -> None:
    add_flag(parser, "load_in_4bit", "Quantize the weights to NF4, as the recipes do.", action="store_true")
