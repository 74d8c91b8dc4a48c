"""What every group of options can do."""

from dataclasses import field, fields
from typing import Any, Self


def option(default: Any, help: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


class Options:
    @classmethod
    def read_from(cls, source: object, **overrides: Any) -> Self:
        """Take these options from an object that has some of them, such as a config or parsed flags."""
        names = [each.name for each in fields(cls)]  # type: ignore[arg-type]
        if unknown := sorted(overrides.keys() - set(names)):
            raise TypeError(f"Unknown curation option: {', '.join(unknown)}. The options are: {', '.join(names)}.")
        return cls(**{name: getattr(source, name) for name in names if hasattr(source, name)} | overrides)
