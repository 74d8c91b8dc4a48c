"""Where a data set keeps each part of a row."""

from dataclasses import dataclass

from srt.options.base import Options, option


@dataclass
class ColumnOptions(Options):
    instruction_column: str | None = option(None, "The column with the instruction, if it isn't recognised.")
    input_column: str | None = option(None, "The column with the instruction's input, if it isn't recognised.")
    response_column: str | None = option(None, "The column with the answer, if it isn't recognised.")
    response_marker: str | None = option(None, "For rows that are one text: the string that the answer follows.")
