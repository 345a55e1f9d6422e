"""The `SHARDGATE` setting: the middleware's options, and defaults for views and throttles."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from .._http.gate import Gate, Options
from .._model.validation import suggestion

_NAMES: Final = ("limiter", *Options.__annotations__)
# These describe the site. The rest describe one limit, and so are the middleware's alone.
SITE_WIDE: Final = ("limiter", "trusted_proxies", "client_header", "legacy_headers", "on_refusal")
# A setting cannot import an app's code, so it may give a dotted path for these.
_IMPORTED: Final = ("limiter", "consume", "key", "refund_if", "on_refusal")


def read_setting(names: tuple[str, ...] = _NAMES) -> dict[str, Any]:
    setting = getattr(settings, "SHARDGATE", {})
    if not isinstance(setting, Mapping):
        raise ImproperlyConfigured("settings.SHARDGATE must be a dict of options")
    for name in setting.keys() - set(_NAMES):
        hint = suggestion(str(name).lower(), _NAMES)
        raise ImproperlyConfigured(f"settings.SHARDGATE has no option {name!r}.{hint}")
    return {name: _imported(name, setting[name]) for name in names if name in setting}


def _imported(name: str, value: Any) -> Any:
    if not (name in _IMPORTED and isinstance(value, str)):
        return value
    try:
        return import_string(value)
    except ImportError as error:
        raise ImproperlyConfigured(f"settings.SHARDGATE[{name!r}]: {error}") from error


def site_gate() -> Gate | None:
    """None if the setting describes no limit for the middleware to charge."""
    options = read_setting()
    if options.keys() <= set(SITE_WIDE):
        return None
    if missing := [name for name in ("limiter", "resource", "consume") if name not in options]:
        raise ImproperlyConfigured(f"settings.SHARDGATE needs {' and '.join(map(repr, missing))}")
    try:
        return Gate(**options)
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(f"settings.SHARDGATE: {error}") from error


class ViewGate:
    """A view's own options over the site's. It follows a test's `override_settings`."""

    def __init__(self, limiter: Any, options: Mapping[str, Any]) -> None:
        # An iterator would be empty the second time.
        self._own = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        if limiter is not None:
            self._own["limiter"] = limiter
        self._built = self._build()  # so that a bad option fails at the start

    def get(self) -> Gate:
        if self._built[0] is not getattr(settings, "SHARDGATE", None):
            self._built = self._build()
        return self._built[1]

    def _build(self) -> tuple[object, Gate]:
        options = read_setting(tuple(set(SITE_WIDE) - self._own.keys()))
        options.update(self._own)
        if "limiter" not in options:
            raise ImproperlyConfigured("pass a limiter, or name one in settings.SHARDGATE")
        return getattr(settings, "SHARDGATE", None), Gate(**options)
