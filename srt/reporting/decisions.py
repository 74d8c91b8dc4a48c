"""A run's decisions as a table, for questions about a million of them at once."""

from collections import Counter

import pandas as pd
import pyarrow as pa
import pyarrow.json

from srt.options import Reason
from srt.reporting.census import Counts, Outcome, Standing
from srt.reporting.folder import RunFolder
from srt.reporting.grounds import is_doubtful
from srt.selection.overrides import OVERRIDE

_SPANS = pa.list_(pa.list_(pa.int64()))
_TYPES = (
    dict.fromkeys(("index", "step", "response_tokens", "duplicate_of"), pa.int64())
    | dict.fromkeys(("ifd", "rifd", "bits_per_byte", "weight", "evidence", "junk_probability", "doubt"), pa.float64())
    | dict.fromkeys(("status", "origin", "decision", "reason", "cause", "doubted_for"), pa.string())
    | {"surprising": _SPANS}
)
_KEPT = [reason for reason in Reason if reason.is_kept]
_FAULTS = [reason for reason in Reason if reason.is_fault]


def read_decisions(folder: RunFolder) -> pd.DataFrame:
    """A column that an earlier version of the log lacks is empty."""
    text = folder.log("decisions").read_bytes()
    whole_lines = memoryview(text)[: text.rfind(b"\n") + 1]  # the run may be writing the last
    if not whole_lines:
        return pd.DataFrame()
    options = pyarrow.json.ParseOptions(pa.schema(_TYPES), unexpected_field_behavior="ignore")
    table = pyarrow.json.read_json(pa.BufferReader(whole_lines), parse_options=options)
    return table.to_pandas(types_mapper={_SPANS: pd.ArrowDtype(_SPANS)}.get)


class Decisions:
    """What a `Census` finds line by line, found for a whole log at once."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table, self.originals = table, table[table["origin"] == "original"]
        self._rewritten = table.loc[table["reason"].isin(_KEPT) & (table["origin"] == "rewrite"), "index"].unique()
        kinds = self.originals.groupby(["reason", "cause"], dropna=False).indices
        standing = pd.Series(0, self.originals.index)
        for (reason, cause), positions in kinds.items():
            standing.iloc[positions] = int(Standing.of(Reason(reason), cause))
        standing = standing.sort_values(kind="stable")
        self.outcomes = self.originals.loc[standing.index].drop_duplicates("index", keep="last").sort_index()

    def counts(self) -> Counts:
        table, outcomes = self.table, Counter[Outcome]()
        for (reason, cause), rows in self.outcomes.groupby(["reason", "cause"], dropna=False).size().items():
            outcomes[Outcome.of(reason, cause if isinstance(cause, str) else None)] += rows
        return Counts(
            outcomes,
            repeats=table.loc[table["duplicate_of"].notna(), "index"].nunique(),
            rewritten=len(self._rewritten),
            candidates=len(table),
            candidates_kept=int(table["reason"].isin(_KEPT).sum()),
        )

    def rejected(self) -> pd.DataFrame:
        rows = self.outcomes[~self.outcomes["reason"].isin(_KEPT)]
        return rows.assign(is_rewritten=rows["index"].isin(self._rewritten))

    def doubtful(self) -> pd.DataFrame:
        """For each kept row, the last decision that gives cause to look at it, if any does."""
        rows = self.originals
        is_notable = (
            is_doubtful(rows["junk_probability"], rows["doubt"]) & rows["reason"].isin(_KEPT)
            | rows["reason"].isin(_FAULTS)
            | rows["duplicate_of"].notna()
            | (rows["cause"] == OVERRIDE)
        )
        return rows[is_notable & ~rows["index"].isin(self.rejected()["index"])].drop_duplicates("index", keep="last")
