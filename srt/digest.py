"""Short names for content."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any


def digest(parts: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(json.dumps(part, default=str).encode())
    return hasher.hexdigest()[:32]
