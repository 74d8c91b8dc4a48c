"""Compare models by how well they predict a data set's answers."""

from argparse import ArgumentParser, Namespace

from srt.cli.flags import add_4bit, add_data_and_model, add_max_length
from srt.cli.inputs import read_columns, read_data


def add_flags(parser: ArgumentParser) -> None:
    add_data_and_model(parser, action="append")
    add_max_length(parser)
    add_4bit(parser)


def run(flags: Namespace) -> None:
    from srt.console import say, show_table

    data = read_data(flags)
    from srt.evaluation.perplexity import compare

    ranking = compare(flags.model, data, read_columns(flags), flags.dtype, flags.max_length, flags.load_in_4bit)
    say(f"Compared on the {ranking.rows:,} of {len(data):,} rows that every model reads whole.")
    show_table(
        ["model", "tokens", "loss", "perplexity", "bits per byte"],
        [
            [name, fit.tokens, f"{fit.loss:.4f}", f"{fit.perplexity:.2f}", f"{fit.bits_per_byte:.4f}"]
            for name, fit in ranking.fits
        ],
    )
    first, _ = ranking.fits[0]
    for name, gap in ranking.behind_first.items():
        finding = f"{name} is worse than" if gap.is_measurable else f"No measurable difference between {name} and"
        say(f"{finding} {first}: {gap} bits per byte.")
