"""A route whose body goes straight to its model.

FastAPI still describes it, but its general way of finding arguments costs as much as a decision.
In a flood that would leave no time for the requests that can be served.
"""

import asyncio
from collections.abc import Callable, Coroutine
from inspect import signature
from typing import Any, Final

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError

_BODY_SECONDS: Final = 10


class JsonRoute(APIRoute):
    """Its endpoint takes `body`, a model, and perhaps `request`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        endpoint, parameters = self.endpoint, signature(self.endpoint).parameters
        model, takes_request = parameters["body"].annotation, "request" in parameters

        async def handle(request: Request) -> Response:
            # A web page can send other types to a server on its own machine, unasked.
            if not request.headers.get("content-type", "").lower().startswith("application/json"):
                raise ValueError("send the body as Content-Type: application/json")
            try:
                async with asyncio.timeout(_BODY_SECONDS):
                    body = model.model_validate_json(await request.body())
            except TimeoutError:
                raise HTTPException(408, f"The body took over {_BODY_SECONDS} s.") from None
            except ValidationError as error:
                raise ValueError(_first_fault(error)) from None
            response: Response = await (
                endpoint(body, request) if takes_request else endpoint(body)
            )
            return response

        return handle


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    place = [str(part) for part in fault["loc"]]
    if not place:
        return f"the body must be a JSON object: {fault['msg']}"
    if fault["type"] == "int_type":  # the first of an amount's two types
        return f"{'.'.join(place[:-1])}: Input should be a number"
    return f"{'.'.join(place)}: {fault['msg']}"
