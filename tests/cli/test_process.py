"""What needs a process of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.support.world import wait_until


def command(*words, hide=None):
    hidden = f"sys.modules[{hide!r}] = None; " if hide else ""
    return [
        sys.executable,
        "-c",
        f"import sys; {hidden}from shardgate._cli import main; main()",
        *words,
    ]


def group_has_ended(process):
    try:
        os.killpg(process.pid, 0)
    except ProcessLookupError:
        return True
    return False


@pytest.mark.parametrize(("module", "extra"), [("typer", "cli"), ("ministack", "local")])
def test_a_missing_extra_is_named_in_one_line(module, extra):
    done = subprocess.run(command("demo", hide=module), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert f"pip install '.[{extra}]'" in line


def test_the_demo_grows_and_merges_within_the_limit_and_stops_what_it_started(tmp_path):
    environment = os.environ | {"AWS_PROFILE": "absent", "http_proxy": "http://127.0.0.1:9"}
    with subprocess.Popen(
        command("demo", "--json"),
        stdout=subprocess.PIPE,
        env=environment,
        cwd=tmp_path,
        start_new_session=True,
    ) as process:
        report = json.loads(process.communicate(timeout=180)[0])
    assert process.returncode == 0
    assert 0 < report["admitted"] <= report["allowed"]
    assert report["doublings"][0]["shard_count"] == 2
    assert len(report["shards"]) > 1
    assert sum(shard["writes"] for shard in report["shards"]) >= report["admitted"]
    merge = report["merge"]
    assert merge["previous_shard_count"] > merge["shard_count"] == 1
    assert merge["consumed_after"] == merge["consumed_before"] + 1 > report["admitted"]
    wait_until(lambda: group_has_ended(process))
    assert list(tmp_path.iterdir()) == []


def test_local_prints_its_variables_and_stops_on_a_signal():
    with subprocess.Popen(
        command("local", "--port", "0"), stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            variables = {}
            while "SHARDGATE_TABLE" not in variables:
                name, value = process.stdout.readline().removeprefix("export ").strip().split("=")
                variables[name] = value
            url = urlsplit(variables["AWS_ENDPOINT_URL"])
            socket.create_connection((url.hostname, url.port)).close()
        finally:
            process.send_signal(signal.SIGTERM)
    assert (url.hostname, variables["SHARDGATE_TABLE"]) == ("127.0.0.1", "shardgate-dev")
    assert process.returncode == 130
    wait_until(lambda: group_has_ended(process))
