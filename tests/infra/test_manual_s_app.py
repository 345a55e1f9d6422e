from pathlib import Path

from tests.support.manual import python_of


def test_the_manual_s_app_synthesises():
    names = {}
    exec(python_of(Path(__file__).parents[2] / "docs/deployment.md"), names)
    assert [stack.stack_name for stack in names["app"].synth().stacks] == ["Api"]
