"""Running a function of a test module in a process of its own, where a hang can be ended."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

_MAIN = """
import faulthandler, json, runpy, sys
faulthandler.dump_traceback_later(float(sys.argv[4]), exit=True)
print(json.dumps(runpy.run_path(sys.argv[1])[sys.argv[2]](**json.loads(sys.argv[3]))))
"""


def run_program(function, seconds=90, env=None, **arguments):
    """What it returns. It must end by itself, and print no complaint."""
    words = function.__code__.co_filename, function.__name__, json.dumps(arguments), str(seconds)
    done = subprocess.run(
        [sys.executable, "-c", _MAIN, *words],
        cwd=ROOT,
        env=env,
        capture_output=True,
        text=True,
        timeout=seconds + 30,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1])
