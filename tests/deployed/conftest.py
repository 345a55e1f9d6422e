"""Two stacks, deployed on ministack by the real CDK CLI."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest

from shardgate import Admin, RateLimiter
from shardgate._local.emulator import Emulator

ROOT = Path(__file__).parents[2]
CDK = ROOT / "node_modules" / ".bin" / "cdk"


class Deployment:
    def __init__(self, emulator, outputs):
        self.outputs, self.table = outputs, outputs["TableName"]
        self.session = boto3.Session(
            emulator.environment["AWS_ACCESS_KEY_ID"],
            emulator.environment["AWS_SECRET_ACCESS_KEY"],
            region_name=emulator.environment["AWS_REGION"],
        )
        self.endpoint_url = emulator.endpoint_url
        self._options = {"endpoint_url": self.endpoint_url, "session": self.session, "timeout": 30}

    def admin(self, **options):
        return Admin(self.table, **self._options, **options)

    def limiter(self, **options):
        return RateLimiter(self.table, **self._options, **options)

    def client(self, service):
        return self.session.client(service, endpoint_url=self.endpoint_url)


@pytest.fixture(scope="session")
def deployments(tmp_path_factory):
    assert CDK.exists(), "the CDK CLI is missing: run `npm ci`"
    home = tmp_path_factory.mktemp("cdk")
    with Emulator() as emulator:
        environment = os.environ | emulator.environment
        environment |= {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "CDK_HOME": str(home),
            "CDK_DISABLE_CLI_TELEMETRY": "true",
            "CDK_DISABLE_VERSION_CHECK": "true",
            "CDK_VALIDATION": "false",  # Slow to start, and tests/infra runs it.
        }

        def cdk(*arguments, cwd):
            command = [CDK, *arguments, "--no-notices"]
            done = subprocess.run(
                command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
            )
            assert done.returncode == 0, done.stdout + done.stderr

        def deploy(name, *options):
            outputs = home / f"{name}.json"
            files = ("--output", home / name, "--outputs-file", outputs)
            cdk(
                "deploy",
                "-c",
                f"env={name}",
                *options,
                "--require-approval=never",
                *files,
                cwd=ROOT,
            )
            ((stack, values),) = json.loads(outputs.read_text()).items()
            assert stack == values["TableName"] == f"shardgate-{name}"
            return values

        # Away from cdk.json, so that the app is not run for nothing.
        cdk("bootstrap", f"aws://000000000000/{environment['AWS_REGION']}", cwd=home)
        with ThreadPoolExecutor() as pool:
            full = pool.submit(deploy, "prod")
            bare = pool.submit(deploy, "dev", "-c", "aggregator=false")
        yield {
            "aggregator": Deployment(emulator, full.result()),
            "no aggregator": Deployment(emulator, bare.result()),
        }


@pytest.fixture
def deployed(deployments):
    return deployments["aggregator"]
