"""What we tell the person who started the run."""

import os
import sys

from tqdm import tqdm


def say(message: str) -> None:
    """Print once per job, without breaking a progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(f"[srt] {message}", file=sys.stderr)
