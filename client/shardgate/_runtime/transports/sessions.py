"""botocore's sessions and clients, which resolve credentials, Region, endpoint and CA bundle."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, Final, Generic, NamedTuple, TypeVar

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError
from botocore.loaders import create_loader
from botocore.utils import get_environ_proxies

from shardgate_core.errors import ConfigurationError
from shardgate_core.replies import Outcome, Reply
from shardgate_core.sdk import sdk_options

from ..connection import Connection
from ..process import process_id
from .hooks import count_sdk_handlers

T = TypeVar("T")

_RENEWAL_INTERVAL_SECONDS: Final = 1.0

# Reading the service's model is most of the cost of a session, so they share what has been read.
_shared_loader = cache(create_loader)


class Opened(NamedTuple):
    client: Any
    credentials: Any  # None if there are none
    ca_bundle: str | None
    proxies: dict[str, str]


class Sessions:
    def __init__(self, connection: Connection) -> None:
        boto3 = sys.modules.get("boto3")
        given = connection.session
        if given is not None and not (boto3 and isinstance(given, boto3.Session)):
            raise TypeError(
                f"session must be a boto3.Session or an AioSession, not {type(given).__name__}"
            )
        self.are_ours = given is None
        self._connection = connection
        try:
            first = self._open(connection.region, connection.endpoint_url)
        except BotoCoreError as error:
            raise client_error(error) from error
        self._region, self._url = first.client.meta.region_name, first.client.meta.endpoint_url
        self._first = first
        self._unused = {(process_id(), count_sdk_handlers()): first}

    def open(self) -> Opened:
        """A new client, for the same table whatever the environment says by now."""
        opened = self._unused.pop((process_id(), count_sdk_handlers()), None)
        try:
            opened = opened or self._open(self._region, self._connection.endpoint_url)
        except RecursionError:
            # botocore can make nothing once gevent has patched `ssl` after its import, as happens
            # under `gunicorn --preload`. The first client will do, less its parent's connections.
            self._first.client.close()
            return self._first
        if opened.client.meta.endpoint_url != self._url:
            return self._open(self._region, self._url)
        return opened

    def _open(self, region: str | None, endpoint_url: str | None) -> Opened:
        connection, given = self._connection, self._connection.session
        options = sdk_options(connection.attempt_seconds, connection.most_calls)
        where = {"region_name": region, "endpoint_url": endpoint_url, "config": Config(**options)}
        if given is not None:
            return Opened(given.client("dynamodb", **where), None, None, {})
        session = botocore.session.get_session()
        loader = _shared_loader(session.get_config_variable("data_path"))
        session.register_component("data_loader", loader)
        client = session.create_client("dynamodb", **where)
        ca_bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        proxies = get_environ_proxies(client.meta.endpoint_url)
        return Opened(client, session.get_credentials(), ca_bundle, proxies)


class Renewable(Generic[T]):
    """What is built on a session: on first use, and again once its credentials are rejected."""

    def __init__(self, sessions: Sessions, build: Callable[[Opened], T]) -> None:
        self.current: T | None = None
        self._sessions = sessions
        self._build = build
        self._lock = threading.Lock()  # only ever taken by workers, which callers do not wait on
        self._is_stale = False
        self._renewed_at = -math.inf

    def get(self) -> T:
        current = self.current
        if current is not None and not self._is_stale:
            return current
        with self._lock:
            if self.current is None or self._is_stale:
                self._is_stale = False  # meanwhile, and if this fails, the old one serves
                opened = self._sessions.open()
                if self.current is None or opened.credentials is not None:
                    self.current = self._build(opened)
            return self.current

    def note(self, used: T, reply: Reply) -> None:
        """Credentials that stay wrong must not make every request a call to STS."""
        if reply.outcome is Outcome.OK:
            self._renewed_at = -math.inf
        elif (
            reply.outcome is Outcome.BAD_CREDENTIALS
            and used is self.current
            and self._sessions.are_ours
            and time.monotonic() - self._renewed_at > _RENEWAL_INTERVAL_SECONDS
        ):
            self._is_stale, self._renewed_at = True, time.monotonic()

    def replace(self, outdated: T) -> T:
        """Unlike a renewal, this lets no call go on with the old one."""
        if self._sessions.are_ours:
            with self._lock:
                if self.current is outdated:
                    self.current = self._build(self._sessions.open())
        return self.get()


def client_error(error: Exception) -> ConfigurationError:
    return ConfigurationError(
        f"cannot make a DynamoDB client: {error} (check region=, endpoint_url= and the AWS profile)"
    )
