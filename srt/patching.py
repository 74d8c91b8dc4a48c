"""Temporary changes to objects that we don't own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Shadow attributes on one instance or module, and put back exactly what was there."""
    namespace = vars(owner)
    before = {name: namespace[name] for name in attributes if name in namespace}
    namespace.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            namespace.pop(name, None)
        namespace.update(before)
