"""The Node caller and each gateway's configuration, against the real service."""

import os
import shutil
import socket
import subprocess
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from fastapi import FastAPI

from shardgate.asgi import hash_key
from shardgate.limits_file import apply_file
from tests.support.servers import running
from tests.support.serving import serving
from tests.support.world import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "service"
NGINX_MAIN = """user %s; daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http { access_log off; %s include site; }"""
NGINX_TEMP_PATHS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
GATEWAYS = {
    "nginx": ("nginx.conf", "-p {home} -c {home}/main -e stderr"),
    "caddy": ("Caddyfile", "run --adapter caddyfile --config {home}/site"),
    "traefik": (
        "traefik.yaml",
        "--entryPoints.web.address=127.0.0.1:{port} --providers.file.filename={home}/site.yaml "
        "--global.checkNewVersion=false --global.sendAnonymousUsage=false",
    ),
}


@pytest.fixture
def w(single):
    single.clock.now = time.time()
    apply_file(single.admin, EXAMPLE / "limits.yaml")
    return single


def test_the_node_caller_settles_frees_its_slot_and_reports_a_refusal(w):
    with serving(w, token="secret") as service:
        settings = {"SHARDGATE_URL": str(service.base_url), "SHARDGATE_SERVE_TOKEN": "secret"}

        def run(words):
            command = "node", EXAMPLE / "caller.mjs", "key-1", " ".join(["word"] * words)
            return subprocess.run(
                command, env=os.environ | settings, capture_output=True, text=True, timeout=60
            )

        assert [run(words).stdout for words in (4, 600)] == [
            "996 tokens left\n",
            "396 tokens left\n",
        ]
        refused = run(1)
    assert refused.returncode == 1 and refused.stderr.startswith("429: A rate limit is exceeded.")
    assert w.balance("streams", "key-1", "llm") == 2


@contextmanager
def gateway(name, home, service_port, app_port):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    file_name, options = GATEWAYS[name]
    site = (EXAMPLE / file_name).read_text()
    for example, actual in [(8080, service_port), (8000, app_port), (8088, port)]:
        site = site.replace(f"127.0.0.1:{example}", f"127.0.0.1:{actual}")
    for site_name in ("site", "site.yaml"):
        (home / site_name).write_text(site)
    paths = " ".join(f"{kind}_temp_path {home};" for kind in NGINX_TEMP_PATHS)
    (home / "main").write_text(NGINX_MAIN % (f"{home.owner()} {home.group()}", paths))
    command = name, *options.format(home=home, port=port).split()
    environment = os.environ | {"XDG_CONFIG_HOME": str(home), "XDG_DATA_HOME": str(home)}
    with (
        subprocess.Popen(command, env=environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client,
    ):
        try:
            wait_until(lambda: is_routing(client))
            yield client
        finally:
            process.kill()


def is_routing(client):
    try:
        return client.get("/", headers={"X-API-Key": "probe"}).status_code != 404
    except httpx.TransportError:
        return False


@pytest.mark.parametrize("name", GATEWAYS)
def test_a_gateway_limits_by_key_and_by_an_address_that_cannot_be_forged(w, tmp_path, name):
    if not shutil.which(name):
        message = f"{name} is not on the PATH, so its example was NOT tested"
        if name == "nginx":
            warnings.warn(message, stacklevel=1)
        pytest.skip(message)
    app = FastAPI()
    app.api_route("/", methods=["GET", "POST"])(lambda: "hello")
    with (
        serving(w, "--gates", EXAMPLE / "gates.yaml") as service,
        running(app) as upstream,
        gateway(name, tmp_path, service.base_url.port, upstream.base_url.port) as client,
    ):
        by_key = [client.post("/", headers={"X-API-Key": "k"}, content="x") for _ in range(4)]
        by_address = [client.get("/", headers={"X-Forwarded-For": f"1.1.1.{n}"}) for n in range(4)]
        w.admin.disable(hash_key("probe"))
        disabled = client.get("/", headers={"X-API-Key": "probe"})
    for responses in (by_key, by_address):
        assert [response.status_code for response in responses] == [200, 200, 200, 429]
        assert 1 <= int(responses[3].headers["Retry-After"]) <= 20
    assert by_key[0].json() == "hello"
    if name != "traefik":
        assert by_key[0].headers["RateLimit"].startswith('"requests";a=2')
    assert disabled.status_code == 403
