"""Running the steps, and leaving the table as it was found."""

from typing import Final

from shardgate_core.errors import ConfigurationError, RateLimiterUnavailable, ShardgateError

from ... import Limit, RateLimiter
from .. import output
from ..finding import Finding
from ..options import Options
from . import bucket_steps, lease_steps
from .clock import check_clock
from .scratch import SORT_KEY, Scratch
from .step import Step, WrongAnswer

STEPS: Final = bucket_steps.STEPS | lease_steps.STEPS

_SEE_RUNBOOK: Final = "See 'A failed exercise' in the runbook."
_LIMITER_TIMEOUT_SECONDS: Final = 10


def exercise(options: Options) -> dict[str, Finding]:
    client = options.client("dynamodb")
    findings = {"clock": check_clock(client, options.table_name)}
    scratch = Scratch(client, options.table_name)
    # Said first, as nothing can be said after a kill or a second interrupt.
    output.note(f"Writing scratch items in the namespace {scratch.namespace}.")
    try:
        for name, step in STEPS.items():
            findings[name] = _run_step(scratch, name, step)
            if findings["creation"].result == "failed":
                break
        findings["limiter"] = _check_limiter(options, scratch.namespace)
        findings["removal"] = _remove(scratch)
    except BaseException:  # an interrupt too, even during the removal
        removal = _remove(scratch)
        output.note(f"Stopped: {removal.detail}.")
        raise
    return findings


def _run_step(scratch: Scratch, name: str, step: Step) -> Finding:
    try:
        return Finding("ok", scratch.run(step(scratch.table(), scratch.key(name))))
    except ConfigurationError as error:
        return Finding("failed", str(error), _SEE_RUNBOOK)
    except WrongAnswer as error:
        if scratch.was_resent:
            raise RateLimiterUnavailable(
                f"a call of the step {name!r} had to be repeated, which may be why its answer "
                f"differs ({error}): run it again"
            ) from error
        return Finding("failed", str(error), _SEE_RUNBOOK)
    except LookupError as error:
        return Finding("failed", f"a reply lacks {error}", _SEE_RUNBOOK)


def _check_limiter(options: Options, namespace: str) -> Finding:
    """The steps go through the SDK, whereas a limiter signs and sends its own calls."""
    if options.profile:
        remedy = "Set AWS_PROFILE in place of --profile."
        return Finding("warning", "not checked: a limiter takes no profile", remedy)
    try:
        with RateLimiter(
            options.table_name,
            namespace=namespace,
            endpoint_url=options.endpoint_url,
            region=options.region,
            timeout=_LIMITER_TIMEOUT_SECONDS,
        ) as limiter:
            limiter.peek("limiter", "limiter", limits=[Limit.per_second("limit", 1)])
    except ShardgateError as error:
        return Finding("failed", str(error), _SEE_RUNBOOK)
    return Finding("ok", "reads the table over its own connection")


def _remove(scratch: Scratch) -> Finding:
    remedy = f"Delete the items under {scratch.namespace}/ whose sort key is {SORT_KEY}."
    try:
        left = scratch.run(scratch.remove_all())
    except ShardgateError as error:
        return Finding("failed", f"items may be left in {scratch.namespace}: {error}", remedy)
    if left:
        return Finding("failed", f"still there after deletion: {', '.join(left)}", remedy)
    return Finding("ok", f"nothing is left in {scratch.namespace}")
