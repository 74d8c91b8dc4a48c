"""Curation state in the trainer's checkpoints."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from srt.console import say
from srt.reporting.folder import RunFolder, read_versioned, write_json

STATE_FILE = "curation_state.json"
FORMAT_VERSION = 1
_TRAINER_STATE = "trainer_state.json"


def begin_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    """Ours is the first file of a checkpoint and the trainer's state the last, so one with both is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _TRAINER_STATE).unlink(missing_ok=True)
    write_json(folder / STATE_FILE, {"format_version": FORMAT_VERSION, **state})


def explaining_failure(folder: Path, save: Callable[[], None]) -> None:
    """Libraries report a full disk in many obscure ways."""
    try:
        save()
    except Exception as error:
        free = shutil.disk_usage(folder.parent).free
        raise OSError(
            f"Saving {folder} failed, with {free / 1e6:,.0f} MB free on its disk: {error}. "
            "Earlier checkpoints are intact. Make room, and resume."
        ) from error


def find_checkpoint(requested: Any, output_dir: str) -> Path | None:
    """The checkpoint to resume from. None means that the run was killed before it had one, and starts again."""
    home = Path(output_dir) if requested is True else Path(requested).parent
    if requested is not True:
        if not Path(requested).is_dir():
            raise FileNotFoundError(f"There is no checkpoint at {requested}.")
        if _is_whole(Path(requested)):
            return Path(requested)
        if not Path(requested).name.startswith("checkpoint-"):
            raise ValueError(f"{requested} is not a checkpoint. Name one of the `checkpoint-N` folders of a run.")
        say(f"{requested} was not saved to the end, so the run resumes from before it.")
    run = RunFolder.of(home).description().get("run")
    whole = [path for path in home.glob("checkpoint-*") if path.name.split("-")[-1].isdigit() and _is_whole(path)]
    # The folder may still hold the checkpoints of an earlier run.
    own = [path for path in whole if (path / STATE_FILE).exists() and read_state(path)["run"] == run]
    if not (own or whole or run):
        raise ValueError(f"No checkpoint found in {home}. Start without `resume_from_checkpoint`.")
    return max(own or whole, key=lambda path: int(path.name.split("-")[-1]), default=None)


def read_state(checkpoint: Path) -> dict[str, Any]:
    if not (checkpoint / STATE_FILE).exists():
        raise ValueError(
            f"{checkpoint} has no curation state, so it is from a run without curation. Resume it with SFTTrainer, "
            "or load its weights as the model and start a new run."
        )
    return read_versioned(checkpoint / STATE_FILE, FORMAT_VERSION)


def check_same_run(saved: dict[str, Any], now: dict[str, Any], checkpoint: Path) -> None:
    for name, value in now.items():
        if saved[name] != value:
            values = "" if name in ("data", "tokenizer") else f" ({saved[name]!r} then, {value!r} now)"
            raise ValueError(
                f"Can't resume from {checkpoint}: the {name} has changed{values}, so its windows and scores no longer "
                "apply. Change it back, or load the checkpoint's weights as the model and start a new run."
            )


def _is_whole(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / _TRAINER_STATE).read_text())
    except (OSError, ValueError):
        return False
    return True
