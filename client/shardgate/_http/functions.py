"""Options that are a value, a function that gives one, or an async function that does."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

# Takes an option and its arguments.
Call = Callable[..., Awaitable[Any]]


def check_function(option: str, function: object, of_what: str) -> None:
    if not (function is None or callable(function)):
        raise TypeError(f"{option} must be a function of {of_what}")


def is_async(option: object) -> bool:
    return callable(option) and any(map(inspect.iscoroutinefunction, (option, option.__call__)))


def evaluate(option: Any, *arguments: Any) -> Any:
    return option(*arguments) if callable(option) else option


async def call_on_the_loop(option: Any, *arguments: Any) -> Any:
    value = evaluate(option, *arguments)
    return await value if inspect.isawaitable(value) else value
