import shlex
import time
from dataclasses import dataclass
from json import loads

import pytest

from shardgate._cli import app
from shardgate._cli.options import Options
from tests.support.world import shared_session


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return loads(self.out)


@pytest.fixture
def shardgate(single, monkeypatch, capsys):
    """Runs a command line in this process, on the table of `single`."""
    single.clock.now = time.time()
    monkeypatch.setenv("SHARDGATE_TABLE", single.table)
    monkeypatch.setenv("AWS_ENDPOINT_URL", single.wire.url)
    monkeypatch.setattr(Options, "_session", shared_session("sync"))

    def run(line, *words):
        with pytest.raises(SystemExit) as stop:
            app.run([*shlex.split(line, comments=True), *map(str, words)])
        return Result(stop.value.code, *capsys.readouterr())

    return run
