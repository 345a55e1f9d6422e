"""The tokens of a call to OpenAI's or Anthropic's API: estimated before it, and reported after."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Final

from .._model.validation import MAX_AMOUNT, check_flag, check_limit_name, check_number
from ._library import library_of

_ASCII_CHARACTERS_PER_TOKEN: Final = 4
# For an image, a recording or a file. Its encoded length says little about its cost.
_TOKENS_PER_ATTACHMENT: Final = 1600
_ATTACHMENT: Final = re.compile(r"data:[^,]{0,200};base64,|[A-Za-z0-9+/_-]{1000}")
_ATTACHMENT_FIELDS: Final = (
    *("data", "file_data", "url", "image_url", "result"),
    *("encrypted_content", "signature"),
)
_PROMPT_FIELDS: Final = ("messages", "input", "prompt", "system", "instructions")
_SCHEMA_FIELDS: Final = ("tools", "functions", "response_format", "text", "output_config")
_OUTPUT_FIELDS: Final = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_EARLIER_TURN_FIELDS: Final = ("previous_response_id", "conversation")
_COUNTING_PATHS: Final = ("/count_tokens", "/input_tokens")
_INPUT_ONLY_PATHS: Final = ("/embeddings", "/moderations", "/audio/speech")
_UNFINISHED_STATUSES: Final = ("queued", "in_progress")
_UNFINISHED_EVENTS: Final = (
    *("message_start", "response.created"),
    *("response.queued", "response.in_progress"),
)


@dataclass(frozen=True)
class LLMTokens:
    """`estimate` is a transport's `consume`, and `used` its `settle`.

    `total`, `input`, `output` and `requests` are the names that your limits give those counts.
    """

    _: KW_ONLY
    total: str | None = None
    input: str | None = None
    output: str | None = None
    requests: str | None = None
    default_output_tokens: int = 1024  # for a request that sets no maximum
    count_cache_reads: bool = True  # of Anthropic's, which lists them apart

    def __post_init__(self) -> None:
        given = self.total, self.input, self.output, self.requests
        names = [check_limit_name(name) for name in given if name is not None]
        if not names or len(set(names)) < len(names):
            raise ValueError("LLMTokens needs a limit's name for each count, as in total='tpm'")
        check_number("default_output_tokens", self.default_output_tokens)
        check_flag("count_cache_reads", self.count_cache_reads)

    def estimate(self, request: Any) -> dict[str, float]:
        """The prompt by its length, and the most that the answer may take."""
        body = _prompt_body(request)
        prompt = {name: body[name] for name in body.keys() & {*_PROMPT_FIELDS, *_SCHEMA_FIELDS}}
        input_tokens = math.ceil(sum(_weights(prompt)))
        output_tokens = 0
        if body and not request.url.path.endswith(_INPUT_ONLY_PATHS):
            most = _first_count(body, *_OUTPUT_FIELDS) or self.default_output_tokens
            output_tokens = most * (_first_count(body, "n") or 1)
        requests = {self.requests: 1} if self.requests else {}
        return self._amounts(input_tokens, output_tokens) | requests

    def used(self, response: Any) -> dict[str, float] | None:
        """None, so that the estimate stands, unless the response has its final usage."""
        if not (response.is_success and _may_use_tokens(response.request)):
            return None
        usage = _reported_usage(response)
        if response.request.url.path.endswith(_INPUT_ONLY_PATHS):
            usage["completion_tokens"] = 0
        input_tokens = output_tokens = 0
        for part in [usage, *_compactions(usage)]:
            read = _first_count(part, "prompt_tokens", "input_tokens")
            written = _first_count(part, "completion_tokens", "output_tokens")
            if read is None or written is None:
                return None
            input_tokens += read + (_first_count(part, "cache_creation_input_tokens") or 0)
            if self.count_cache_reads:
                input_tokens += _first_count(part, "cache_read_input_tokens") or 0
            output_tokens += written
        return self._amounts(input_tokens, output_tokens)

    def _amounts(self, input_tokens: int, output_tokens: int) -> dict[str, float]:
        names = self.total, self.input, self.output
        counts = input_tokens + output_tokens, input_tokens, output_tokens
        return {name: min(n, MAX_AMOUNT) for name, n in zip(names, counts, strict=True) if name}


def _may_use_tokens(request: Any) -> bool:
    return request.method == "POST" and not request.url.path.endswith(_COUNTING_PATHS)


def _reported_usage(response: Any) -> dict[str, Any]:
    """Zero if the call only edits, archives or cancels an object, whose usage it shows again."""
    if response.headers.get("content-type", "").startswith("text/event-stream"):
        return _streamed_usage(response.content)
    shown, request = _load(response.content), response.request
    usage, shown_id = _usage(shown), shown.get("id")
    is_named_in_path = shown_id and f"/{shown_id}/" in f"{request.url.path}/"
    if usage and is_named_in_path and not any(_prompt_body(request).values()):
        return {"input_tokens": 0, "output_tokens": 0}
    return usage


def _prompt_body(request: Any) -> dict[str, Any]:
    """Empty if the request has no prompt."""
    if not _may_use_tokens(request):
        return {}
    if not isinstance(request.stream, library_of(request).ByteStream):  # which must stay unread
        return {"prompt": ""} if "json" in request.headers.get("content-type", "") else {}
    body = _load(request.read())
    has_prompt = body.keys() & {*_PROMPT_FIELDS, *_OUTPUT_FIELDS, *_EARLIER_TURN_FIELDS}
    return body if has_prompt else {}


def _weights(prompt: dict[str, Any]) -> Iterator[float]:
    """Without recursion, since a gateway's clients choose how deep it goes."""
    pending: list[tuple[str, Any]] = list(prompt.items())
    while pending:
        field, value = pending.pop()
        if isinstance(value, dict):
            yield sum(map(_text_tokens, value))
            pending += value.items()
        elif isinstance(value, list):
            pending += ((field, item) for item in value)
        elif not isinstance(value, str):
            yield 1
        elif field in _ATTACHMENT_FIELDS and _ATTACHMENT.match(value):
            yield _TOKENS_PER_ATTACHMENT
        else:
            yield _text_tokens(value)


def _text_tokens(text: str) -> float:
    """Outside ASCII, a character is about a token."""
    in_ascii = len(text.encode("ascii", "ignore"))
    return in_ascii / _ASCII_CHARACTERS_PER_TOKEN + len(text) - in_ascii


def _streamed_usage(events: bytes) -> dict[str, Any]:
    """Empty if the stream was cut short. Later events' counts replace earlier ones."""
    usage: dict[str, Any] = {}
    is_final = False
    for line in events.splitlines():
        if not (line.startswith(b"data:") and b'"usage"' in line):
            continue
        event = _load(line.removeprefix(b"data:"))
        if found := _usage(event) or _usage(event.get("message")) or _usage(event.get("response")):
            usage |= found
            is_early = event.get("type") in _UNFINISHED_EVENTS or _is_midway(event.get("choices"))
            is_final = not is_early
    return usage if is_final else {}


def _is_midway(choices: object) -> bool:
    """Some servers put the usage so far in every chunk."""
    return isinstance(choices, list) and any(
        isinstance(choice, dict) and not choice.get("finish_reason") for choice in choices
    )


def _usage(holder: object) -> dict[str, Any]:
    if not isinstance(holder, dict) or holder.get("status") in _UNFINISHED_STATUSES:
        return {}
    usage = holder.get("usage")
    return {k: n for k, n in usage.items() if n is not None} if isinstance(usage, dict) else {}


def _compactions(usage: dict[str, Any]) -> list[dict[str, Any]]:
    """Anthropic's totals leave these out."""
    steps = found if isinstance(found := usage.get("iterations"), list) else []
    return [step for step in steps if isinstance(step, dict) and step.get("type") == "compaction"]


def _first_count(fields: dict[str, Any], *names: str) -> int | None:
    counts = (fields.get(name) for name in names)
    return next((n for n in counts if type(n) is int and n >= 0), None)


def _load(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
