"""ministack, as a child process on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from typing import Final, Self

from shardgate_core.errors import ConfigurationError
from shardgate_core.extras import require

_HOST: Final = "127.0.0.1"
_START_SECONDS: Final = 60.0
# A terminal sends Ctrl-C to the child too, while this process still has requests to finish. A
# process group of its own would also hide the terminal's closing from it, and leave it running.
_RUN_MINISTACK: Final = """
import runpy, signal
if hasattr(signal, "pthread_sigmask"):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
runpy.run_module("ministack", run_name="__main__", alter_sys=True)
"""


class Emulator:
    """Runs for the length of a `with` block, on `port` or a free one."""

    def __init__(self, port: int = 0) -> None:
        require("local", "ministack")
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((_HOST, port))
            except (OSError, OverflowError) as error:
                raise ConfigurationError(f"cannot listen on port {port}: {error}") from None
            self.port: int = probe.getsockname()[1]
        self.endpoint_url = f"http://{_HOST}:{self.port}"
        # Points any AWS SDK or tool at the emulator, and at nothing else.
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint_url,
            "AWS_ACCESS_KEY_ID": "local",
            "AWS_SECRET_ACCESS_KEY": "local",
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self) -> Self:
        self._directory = tempfile.TemporaryDirectory(
            prefix="shardgate-", ignore_cleanup_errors=True
        )
        log_path = os.path.join(self._directory.name, "ministack.log")
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("AWS_")},
            **self.environment,
            "BIND_HOST": _HOST,  # its default is every interface
            "GATEWAY_PORT": str(self.port),
            "IOT_MTLS_ENABLED": "0",
            "SFTP_ENABLED": "0",
            "TMPDIR": self._directory.name,
        }
        with open(log_path, "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _RUN_MINISTACK],
                env=environment,
                cwd=self._directory.name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self._await_port(log_path)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._process.terminate()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._directory.cleanup()

    def _await_port(self, log_path: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                socket.create_connection((_HOST, self.port), timeout=1).close()
                return
            except OSError:
                time.sleep(0.05)
        with open(log_path, errors="replace") as log:
            raise ConfigurationError(f"the emulator did not start:\n{log.read()[-2000:]}")
