"""Add exact IFD and r-IFD to every row of a data set. Run it again to resume."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from srt.cli.flags import add_data_and_model, add_flag, add_max_length, add_output, positive
from srt.cli.inputs import beside, claim_output, listed, read_columns, read_data


def add_flags(parser: ArgumentParser) -> None:
    add_data_and_model(parser)
    add_output(parser, "The file to write. Its suffix sets the format.", required=True)
    add_flag(parser, "verdicts", "Also add what training's checks make of each row.", action="store_true")
    add_flag(parser, "ifd_only", "Skip r-IFD, which is faster.", action="store_true")
    add_flag(parser, "column_prefix", "Put this before each score column's name.", default="")
    add_flag(parser, "scoring_token_budget", "Tokens in one pass. By default, set by the device.", type=positive)
    add_max_length(parser)


def run(flags: Namespace) -> None:
    from srt.console import say
    from srt.data.sample import OK
    from srt.digest import digest

    output = claim_output(flags, flags.data)
    data, columns = read_data(flags), read_columns(flags)
    from srt.curation.offline import assessor_for, check_prefix
    from srt.scoring.dataset import load_scorer, scored
    from srt.scoring.progress import Progress

    check_prefix(data, flags.column_prefix, flags.verdicts)
    scorer = load_scorer(flags.model, data, columns, None, flags.dtype, flags.max_length, flags.scoring_token_budget)
    settings = [_model_version(flags.model), flags.dtype, flags.max_length, flags.ifd_only, vars(columns)]
    if flags.verdicts:  # a row's verdict depends on the other rows
        settings.append(digest(data.iter(1000)))
    progress = Progress(beside(flags.output, "progress"), settings)
    if progress.path.exists():
        say(f"Going on from {progress.path}. Rows that it holds for this model and these settings aren't scored again.")
    result = scored(data, assessor_for(data, scorer, flags.ifd_only, flags.verdicts), flags.column_prefix, progress)
    statuses = Counter(result[flags.column_prefix + "status"][:])
    if statuses[OK]:
        output.write(list(result))
    progress.path.unlink()
    if not statuses[OK]:
        raise ValueError(f"No row could be scored: {listed(statuses)}.")
    say(f"Wrote {flags.output}: {listed(statuses)}.")
    if flags.verdicts:
        causes = Counter(filter(None, result[flags.column_prefix + "cause"][:]))
        say(f"Training would reject: {listed(causes) or 'none'}. To read the rows: srt report {flags.output}")


def _model_version(name: str) -> list[object]:
    """A folder may hold other weights than it did."""
    files = sorted(path for path in Path(name).glob("*") if path.suffix in (".safetensors", ".bin", ".jinja"))
    return [(path.resolve(), path.stat().st_mtime_ns) for path in files] or [name]
