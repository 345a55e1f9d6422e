"""Holds requests to DynamoDB's rules, and keeps each breach until the test ends.

A breach is kept rather than answered with an error, which the product might swallow.
"""

import json

from tests.support.dynamodb_rules import Breach, check_item, check_request

_breaches = {}  # as an ordered set: one request may pass several watchers


def watch_request(operation, params):
    """Returns the breach, if there is one."""
    try:
        check_request(operation, params)
    except Breach as breach:
        return _keep(operation, breach)
    except Exception as error:
        return _keep(operation, f"malformed ({error!r})")
    return None


def watch_reply(operation, body):
    """Only the reply shows whether an update made an item or a number too large."""
    try:
        check_item(body.get("Attributes", {}))
    except Breach as breach:
        return _keep(operation, breach)
    message = body.get("message") or body.get("Message") or ""
    return _keep(operation, message) if "Item size to update" in message else None


def watched(handle):
    """An emulator's `handle(target, body)`, with its requests and replies watched."""

    def watched_handle(target, body):
        operation = target.split(".")[1]
        watch_request(operation, json.loads(body))
        status, reply = handle(target, body)
        if operation == "UpdateItem":
            watch_reply(operation, json.loads(reply))
        return status, reply

    return watched_handle


def take_breaches():
    """For a test that breaks a rule on purpose."""
    taken = list(_breaches)
    for breach in taken:
        del _breaches[breach]
    return taken


def assert_no_breach():
    if breaches := take_breaches():
        raise AssertionError("\n".join(breaches[:10]))


def _keep(operation, reason):
    breach = f"DynamoDB would refuse this {operation}: {reason}"
    _breaches[breach] = None
    return breach
