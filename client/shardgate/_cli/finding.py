"""One row of what `doctor` reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    result: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None
