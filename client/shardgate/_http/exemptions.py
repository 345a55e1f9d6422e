"""The requests that pass uncharged."""

from collections.abc import Iterable
from typing import Any

from .._model.validation import check_flag
from . import requests
from .addresses import Client, Networks


class Exemptions:
    def __init__(
        self, paths: Iterable[str], networks: Iterable[str], charge_preflights: bool
    ) -> None:
        if isinstance(paths, str):
            raise TypeError("exempt_paths must be a list, such as ['/health']")
        self._paths = {_check_path(path) for path in paths}
        self._folders = tuple(path[:-1] for path in self._paths if path.endswith("/*"))
        self._networks = Networks("exempt_networks", networks, may_name_unix=False)
        self._charges_preflights = check_flag("charge_preflights", charge_preflights)

    def cover(self, request: Any, client: Client) -> bool:
        return (
            client.address in self._networks
            or (bool(self._paths) and self._covers_path(requests.route_path(request)))
            or (not self._charges_preflights and _is_preflight(request))
        )

    def _covers_path(self, path: str) -> bool:
        # Something further in might resolve "..", and so leave the folder.
        is_in_folder = path.startswith(self._folders) and ".." not in path.split("/")
        return is_in_folder or path in self._paths


def _check_path(path: object) -> str:
    if not isinstance(path, str) or not path.startswith("/") or "*" in path.removesuffix("/*"):
        raise ValueError(f"exempt_paths holds paths such as '/health' or '/static/*', not {path!r}")
    return path


def _is_preflight(request: Any) -> bool:
    return requests.method(request) == "OPTIONS" and all(
        requests.header(request, name) for name in ("Origin", "Access-Control-Request-Method")
    )
