"""The Django and Flask sites, each under a real server."""

import os
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from shardgate import limits_file
from shardgate._local import in_process
from tests.support.servers import in_a_process
from tests.support.wire import Wire
from tests.support.world import World, in_threads

ROOT = Path(__file__).parents[2]
GUNICORN = [sys.executable, "-m", "gunicorn", "--bind", "fd://{fd}", "--workers", "2", "--preload"]
SERVERS = {
    "django under gunicorn": [*GUNICORN, "django.core.wsgi:get_wsgi_application()"],
    "django under uvicorn": [
        *(sys.executable, "-m", "uvicorn", "--fd", "{fd}", "--lifespan", "off"),
        *("--factory", "django.core.asgi:get_asgi_application"),
    ],
    "flask under gunicorn": [*GUNICORN, "examples.flask_site:app"],
}
QUICK_SETTINGS = """
from examples.django_site.settings import *
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
"""
MAKE_USERS = """
import django; django.setup()
from django.contrib.auth.models import User
from django.core.management import call_command
call_command("migrate", verbosity=0)
for name in ("ada", "bob"):
    User.objects.create_user(name, password=f"{name}'s password")
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    home = tmp_path_factory.mktemp("sites")
    (home / "quick_settings.py").write_text(QUICK_SETTINGS)
    environment = {
        "PYTHONPATH": f"{home}{os.pathsep}{ROOT}",
        "DJANGO_SETTINGS_MODULE": "quick_settings",
        "DJANGO_DATABASE": str(home / "site.sqlite3"),
        "DJANGO_SECRET_KEY": "testing",
        "FLASK_SECRET_KEY": "testing",
    }
    subprocess.run([sys.executable, "-c", MAKE_USERS], env=os.environ | environment, check=True)
    return environment


@pytest.fixture(scope="module", params=SERVERS)
def server(request, environment, tmp_path_factory):
    with ExitStack() as stack:
        wire = Wire(in_process.handle)
        stack.callback(wire.close)
        world = World(wire, "sync")
        stack.callback(world.close)
        world.clock.now = time.time()
        limits_file.apply_file(world.admin, ROOT / "examples/site_limits.yaml")
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        command = [word.format(fd=listener.fileno()) for word in SERVERS[request.param]]
        log = tmp_path_factory.mktemp("server") / "log"
        fds = [listener.fileno()]
        stack.enter_context(in_a_process(world, command, ROOT, log, fds, **environment))
        yield request.param, f"http://127.0.0.1:{listener.getsockname()[1]}"


class Browser(httpx.Client):
    def __init__(self, server, address):
        headers = {"X-Forwarded-For": address, "Connection": "close"}
        super().__init__(
            base_url=server[1], headers=headers, timeout=60, trust_env=False, verify=False
        )
        self._has_csrf = server[0].startswith("django")

    def log_in(self, name, password="wrong"):
        form = self.get("/login").json() if self._has_csrf else {}
        return self.post("/login", data=form | {"username": name, "password": password})


def test_a_user_s_limit_follows_them_and_spares_their_neighbour(server):
    ada, ada_elsewhere, bob = (Browser(server, f"192.0.2.{n}") for n in (1, 2, 1))
    for browser, name in [(ada, "ada"), (ada_elsewhere, "ada"), (bob, "bob")]:
        assert browser.log_in(name, f"{name}'s password").status_code == 200
    replies = in_threads(lambda browser: browser.get("/whoami"), [ada, ada_elsewhere] * 8)
    assert Counter(reply.status_code for reply in replies) == {200: 10, 429: 6}
    assert bob.get("/whoami").json() == {"user": "bob"}
    assert Browser(server, "192.0.2.1").get("/whoami").json() == {"user": ""}


def test_an_address_has_five_failures_and_any_number_of_successes(server):
    browser = Browser(server, "198.51.100.1")
    assert [browser.log_in("bob", "bob's password").status_code for _ in range(6)] == [200] * 6
    assert [browser.log_in(f"guess{n}").status_code for n in range(6)] == [401] * 5 + [429]


@pytest.mark.parametrize("name", ["eve", "e" * 1100], ids=["short", "long"])
def test_a_name_has_three_failures_however_many_try_it_at_once(server, name):
    def guess(n):
        return Browser(server, f"203.0.113.{n}").log_in(name.upper() if n % 2 else name)

    assert Counter(reply.status_code for reply in in_threads(guess, range(8))) == {401: 3, 429: 5}


def test_django_throttles_a_user_whom_only_the_view_knows_and_lets_a_page_read_it(server):
    if not server[0].startswith("django"):
        pytest.skip("Flask has no REST framework")
    origin = {"Origin": "http://127.0.0.1:3000"}

    def report(address):
        browser = Browser(server, address)
        asking = origin | {"Access-Control-Request-Method": "GET"}
        assert "RateLimit" not in browser.options("/report", headers=asking).headers
        return browser.get("/report", auth=("bob", "bob's password"), headers=origin)

    replies = [report(f"192.0.2.{n}") for n in (101, 102, 103)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert 1700 < int(replies[-1].headers["Retry-After"]) <= 1800
    assert "Retry-After" in replies[-1].headers["Access-Control-Expose-Headers"]
