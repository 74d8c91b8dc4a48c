"""Scores and verdicts for a whole data set, before any training."""

from collections.abc import Callable

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from srt.console import say
from srt.curation.verdicts import VerdictAssessor
from srt.data.files import whole_dataset
from srt.data.sample import Row
from srt.data.survey import describe_reading
from srt.options import ColumnOptions
from srt.scoring.dataset import Assessor, ModelOrName, scored, scorer_of, scoring_encoder
from srt.scoring.scores import Scorer


def score(
    model: ModelOrName,
    data: object,
    processing_class: PreTrainedTokenizerBase | None = None,
    *,
    verdicts: bool = False,
    dtype: str = "auto",
    max_length: int | None = None,
    ifd_only: bool = False,
    column_prefix: str = "",
    scoring_token_budget: int | None = None,
    formatting_func: Callable[[Row], str] | None = None,
    **column_options: str | None,
) -> Dataset:
    """Score every row of a data set exactly, with a model that stays as it is.

    Args:
        model: A model, or the name or folder of a model or adapter.
        data: A data set, a list of rows, a file, a folder or a Hub id.
        processing_class: The tokenizer. By default, the model's own.
        verdicts: Also add what training's checks make of each row: `reason`, `cause`, `evidence`, `junk_probability`,
            `doubt` and `duplicate_of`.
        dtype: The precision to load a named model in. By default its own, or fp32 on a CPU without bf16.
        max_length: The most tokens of a row to read. By default, the model's context.
        ifd_only: Skip r-IFD, which is faster.
        column_prefix: Put this before each added column's name.
        scoring_token_budget: Tokens in one pass. By default, set by the device.
        formatting_func: Turns a row into its text, as for `SFTTrainer`.
        **column_options: `instruction_column`, `input_column`, `response_column` or `response_marker`.

    Returns:
        The data, with `index`, `status`, `ifd`, `rifd` and the losses behind them added as columns.
    """
    columns = ColumnOptions.read_from(None, **column_options)
    dataset = whole_dataset(data, columns)
    check_prefix(dataset, column_prefix, verdicts)
    encoder = scoring_encoder(model, dataset, columns, processing_class, max_length, formatting_func)
    say(describe_reading(dataset, encoder))
    scorer = scorer_of(model, encoder, dtype, scoring_token_budget)
    return scored(dataset, assessor_for(dataset, scorer, ifd_only, verdicts), column_prefix)


def assessor_for(dataset: Dataset, scorer: Scorer, ifd_only: bool, verdicts: bool) -> Assessor:
    return VerdictAssessor(scorer, ifd_only, dataset) if verdicts else Assessor(scorer, ifd_only)


def check_prefix(dataset: Dataset, prefix: str, verdicts: bool) -> None:
    added = (prefix + name for name in (VerdictAssessor if verdicts else Assessor).types)
    if clashes := [name for name in added if name in dataset.column_names]:
        raise ValueError(f"The data already has the columns {clashes}. Set `column_prefix`, for example to 'srt_'.")
