"""Curation state in the trainer's checkpoints."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from srt.console import warn
from srt.models import load_tokenizer
from srt.reporting.folder import Lineage, RunFolder, read_versioned, write_json

STATE_FILE = "curation_state.json"
FORMAT_VERSION = 2
_TRAINER_STATE = "trainer_state.json"
# Each library has its own words for a write that found no room.
_DISK_IS_FULL = re.compile(r"no space|quota|write failed|unexpected pos|iostream error", re.IGNORECASE)


def begin_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    """Ours is the first file of a checkpoint and the trainer's state the last, so one with both is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _TRAINER_STATE).unlink(missing_ok=True)
    write_json(folder / STATE_FILE, {"format_version": FORMAT_VERSION, **state})


@contextmanager
def explaining_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _DISK_IS_FULL.search(str(error)):
            error.add_note(f"Saving {folder} failed. Earlier checkpoints are intact.")
            raise
        raise OSError(
            f"Saving {folder} failed, with {shutil.disk_usage(folder.parent).free / 1e6:,.0f} MB free on its disk: "
            f"{error}. Earlier checkpoints are intact. Make room, and resume."
        ) from error


def find_checkpoint(requested: str | bool, output_dir: Path) -> Path | None:
    """The checkpoint to resume from. None means that the run was killed before it had one, and starts again."""
    if requested is True:
        found = latest_of_run(output_dir)
        if not (found or RunFolder.of(output_dir).description()):
            raise ValueError(f"No checkpoint found in {output_dir}. Start without `resume_from_checkpoint`.")
        return found
    named = Path(str(requested))
    if not named.is_dir():
        raise FileNotFoundError(f"There is no checkpoint at {named}.")
    if _is_whole(named):
        return named
    if not step_of(named):
        raise ValueError(f"{named} is not a checkpoint. Name one of the `checkpoint-N` folders of a run.")
    warn(f"{named} was not saved to the end, so the run resumes from before it.")
    return latest_of_run(named.parent, before=step_of(named))


def latest_of_run(output_dir: Path, before: float = float("inf")) -> Path | None:
    """The folder may also hold checkpoints of an earlier run, or of steps that a resume has gone back on."""
    whole = [path for path in output_dir.glob("checkpoint-*") if 0 <= step_of(path) < before and _is_whole(path)]
    lineages = {path: Lineage.of(read_state(path)) for path in whole if (path / STATE_FILE).exists()}
    if description := RunFolder.of(output_dir).description():
        current = Lineage.of(description)
    elif lineages:
        current = max(lineages.values(), key=lambda lineage: lineage.attempt)
    else:
        return max(whole, key=step_of, default=None)
    own = [path for path, lineage in lineages.items() if current.holds(lineage, step_of(path))]
    return max(own, key=step_of, default=None)


def step_of(checkpoint: Path) -> int:
    """-1 for a folder that isn't named as a checkpoint."""
    match = re.fullmatch(r"checkpoint-(\d+)", checkpoint.name)
    return int(match[1]) if match else -1


def read_state(checkpoint: Path) -> dict[str, Any]:
    if not (checkpoint / STATE_FILE).exists():
        raise ValueError(
            f"{checkpoint} has no curation state, so it is from a run without curation. Resume it with SFTTrainer, "
            "or load its weights as the model and start a new run."
        )
    state = read_versioned(checkpoint / STATE_FILE, FORMAT_VERSION)
    return _from_version_1(state) if state["format_version"] == 1 else state


def check_same_run(
    saved: dict[str, Any], now: dict[str, Any], checkpoint: Path, tokenizer: PreTrainedTokenizerBase
) -> None:
    if "tokenizer" not in saved:  # its digest held the day's date, so the tokenizer in the checkpoint is the witness
        is_same = load_tokenizer(str(checkpoint)).get_vocab() == tokenizer.get_vocab()
        saved = saved | {"tokenizer": is_same and now["tokenizer"]}
    for name, value in now.items():
        if saved[name] != value:
            values = "" if name in ("data", "tokenizer") else f" ({saved[name]!r} then, {value!r} now)"
            raise ValueError(
                f"Can't resume from {checkpoint}: the {name} has changed{values}, so its windows and scores no longer "
                "apply. Change it back, or load the checkpoint's weights as the model and start a new run."
            )


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Its gate kept other statistics, so the gate warms up afresh. Everything else carries over."""
    curator = state["curator"]
    tallies = {"times_trained": curator["times_trained"], "compared": ""}
    return (state | curator) | {
        "identity": {name: value for name, value in state["identity"].items() if name != "tokenizer"},
        "selector": curator["selector"] | tallies,
        "examiner": {"gate": {}, "pairs": [], "answer_pairs": []},
    }


def _is_whole(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / _TRAINER_STATE).read_text())
    except (OSError, ValueError):
        return False
    return True
