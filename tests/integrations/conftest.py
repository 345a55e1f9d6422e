import pytest

from shardgate import Limit
from tests.support.web_apps import DEFAULTS, KINDS, PEER


@pytest.fixture
def sandbox(shardgate_sandbox):
    shardgate_sandbox.admin().set_limits([Limit.per_minute("rpm", 2)], resource="api")
    return shardgate_sandbox


@pytest.fixture(params=KINDS)
def serve(request, sandbox):
    """Makes an app, and returns a function that sends it a request. That lists who was charged."""
    kind = KINDS[request.param]

    def serve(on_unavailable="block", **options):
        def get(*headers, peer=PEER, **more):
            return kind.send(app, headers, peer, **more)

        get.charged = []
        limiter = getattr(sandbox, kind.limiter)(
            on_unavailable=on_unavailable, on_event=lambda e: get.charged.append(e.entity_id)
        )
        app = kind.make_app(limiter, DEFAULTS | options)
        return get

    serve.kind, serve.name = kind, request.param
    return serve
