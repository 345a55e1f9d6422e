"""The aggregator's code, copied from the installed packages: no Docker, pip or network."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from shardgate_core.extras import require

# All pure Python, so any machine builds for any architecture. The runtime provides boto3.
MODULES: Final = (
    "shardgate_aggregator",
    "shardgate_core",
    "aws_lambda_powertools",
    "jmespath",
    "typing_extensions",
)


@contextmanager
def bundled_code() -> Iterator[Path]:
    """A directory that holds the function's code until the block ends."""
    with TemporaryDirectory(prefix="shardgate-bundle-") as directory:
        for module in MODULES:
            _copy_module(module, Path(directory))
        yield Path(directory)


def _copy_module(name: str, target: Path) -> None:
    require("cdk", name)
    spec = find_spec(name)
    assert spec and spec.origin
    source = Path(spec.origin)
    if spec.submodule_search_locations is None:
        shutil.copyfile(source, target / source.name)
    else:
        # Bytecode differs between machines, and would redeploy code that has not changed.
        shutil.copytree(source.parent, target / name, ignore=shutil.ignore_patterns("__pycache__"))
