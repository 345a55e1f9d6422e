import re
from pathlib import Path

import typer

from shardgate import Admin
from shardgate._cli.app import app

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)


def run_shell_blocks(shardgate, page):
    for line in "".join(blocks(page, "sh")).splitlines():
        result = shardgate(line.removeprefix("shardgate ").partition(" > ")[0])
        assert result.code == 0, (line, result.err)
        assert result.out or re.search("Nothing found|No refusals", result.err), line


def test_the_command_line_page(shardgate):
    run_shell_blocks(shardgate, "cli.md")
    page = (DOCS / "cli.md").read_text()
    for name in typer.main.get_command(app).commands:
        assert re.search(rf"(`|shardgate ){name}\b", page), name


def test_the_limits_file_page(shardgate, single, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = blocks("limits-file.md", "yaml")
    Path("limits.yaml").write_text(first)
    run_shell_blocks(shardgate, "limits-file.md")
    assert len(single.admin.explain("key-1", "llm").limits) == 6

    Path("limits.yaml").write_text(second)
    [code] = blocks("limits-file.md", "python")
    exec(code.replace("shardgate-dev", single.table), {})
    assert len(Admin(single.table).get_limits(resource="reports")) == 2
