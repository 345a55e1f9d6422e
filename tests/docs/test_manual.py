"""The manual's Python runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardgate import Admin
from shardgate._local import in_process
from tests.support.manual import python_of
from tests.support.wire import Wire

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


# tests/infra runs deployment.md, in the process that has loaded the CDK already.
RUN_HERE = [page for page in PAGES if python_of(page) and page.name != "deployment.md"]


@pytest.mark.parametrize("page", RUN_HERE, ids=lambda page: page.name)
def test_a_page_s_python_runs_in_order(page, tmp_path):
    wire = Wire(in_process.handle)
    try:
        Admin("shardgate-dev", endpoint_url=wire.url).create_table()
        script = tmp_path / "page.py"
        script.write_text(python_of(page))
        files = re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        (tmp_path / "limits.yaml").write_text("".join(files[:1]))
        environment = {**os.environ, "AWS_ENDPOINT_URL": wire.url}
        result = subprocess.run(
            [sys.executable, script],
            env=environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
    finally:
        in_process.handle("DynamoDB_20120810.DeleteTable", b'{"TableName": "shardgate-dev"}')
        wire.close()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    def is_broken(path, anchor):
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if is_broken(*link)] == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_no_page_has_pip_fetch_the_package_by_name():
    """On PyPI, that name is not this project's."""
    pages = [*PAGES, ROOT / "examples/README.md"]
    assert [page for page in pages if re.search(r"install [^\n]?shardgate", page.read_text())] == []
