"""A table's entities and limits, as a limits file."""

import json
from typing import Any

import yaml

from .._admin.admin import Admin
from .limit_form import write_limit


def export(admin: Admin) -> dict[str, Any]:
    file: dict[str, Any] = {"defaults": {}, "resources": {}, "entities": {}}
    for entity in admin.list_entities():
        fields = {"parent": entity.parent_id, "cascade": entity.cascade}
        file["entities"][entity.entity_id] = {key: value for key, value in fields.items() if value}
    for level in admin.list_limits():
        if not (limits := {limit.name: write_limit(limit) for limit in level.limits}):
            continue
        shared = level.entity_id is None
        owner = file if shared else file["entities"].setdefault(level.entity_id, {})
        if level.resource is None:
            owner["defaults" if shared else "limits"] = limits
        else:
            owner.setdefault("resources", {})[level.resource] = limits
    return {key: section for key, section in file.items() if section}


def to_yaml(file: dict[str, Any], encoding: str) -> str:
    """Escaped to ASCII if any id could hide in a terminal or a review, or be saved wrongly."""
    safe = encoding.lower() == "utf-8" and json.dumps(file, ensure_ascii=False).isprintable()
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(file, Dumper=dumper, sort_keys=False, allow_unicode=safe)
