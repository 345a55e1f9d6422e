"""What `Admin.usage` takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

UsageWindow = Literal["hour", "day", "month"]
Dimension = Literal["entity", "resource"]


@dataclass(frozen=True)
class UsageRow:
    start: datetime
    consumed: Mapping[str, float]
    entity_id: str | None  # None where the row sums over them
    resource: str | None
    parent_id: str | None = field(default=None, compare=False)  # the entity's, as it is now
