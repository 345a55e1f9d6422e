"""Real servers on loopback."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from tests.support.world import wait_until


@contextmanager
def running(app):
    """An ASGI app under uvicorn, on a thread."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(30)


@contextmanager
def in_a_process(world, command, folder, log_path, pass_fds=(), **environment):
    """A server on the world's table, whose log must hold no traceback."""
    where = {"SHARDGATE_TABLE": world.table, "AWS_ENDPOINT_URL": world.wire.url}
    with log_path.open("w") as log:
        server = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | where | {"HOME": str(log_path.parent)} | environment,
            stdout=log,
            stderr=log,
            pass_fds=pass_fds,
            start_new_session=True,
        )
    try:
        yield
        assert "Traceback" not in log_path.read_text()
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        print(log_path.read_text())
