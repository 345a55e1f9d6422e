"""A clear error when an optional dependency is missing."""

from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    """The advice never names the package to pip: on PyPI, that name is not this project's."""
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(
                f"this needs {module}, from the {extra!r} extra: in a clone of shardgate, "
                f"run pip install '.[{extra}]'",
                name=module,
            )
