"""`httpx` and `httpx2` have one API but no class in common, so a request says which is in use."""

import sys
from functools import cache
from typing import Any, Final

_NAMES: Final = ("httpx", "httpx2")


def library_of(request: object) -> Any:
    for name in _NAMES:
        if name in sys.modules and isinstance(request, sys.modules[name].Request):
            return sys.modules[name]
    raise TypeError(f"expected a request of httpx or httpx2, not {type(request).__name__}")


@cache
def with_base(kind: type, base: type) -> Any:
    """A client accepts only streams that descend from its own library's."""
    return type(kind.__name__, (kind, base), {})
