"""YAML or JSON, as a tree of text that knows its lines.

No scalar is given a type here, so the id `007` stays `007` and `no` stays `no`.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final

import yaml

from .._model.validation import suggestion

MAX_BYTES: Final = 32 * 2**20
MAX_NESTING: Final = 20
MAX_VALUES: Final = 5_000_000  # each alias counting for all that it stands for

_LOADER: Final = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[][{}]|[^][{}\s,:"]+')
_JSON_STRING_OR_COMMENT = re.compile(
    r'"[^"\\]*(?:\\.[^"\\]*)*"?|(?P<comment>//[^\n]*|/\*.*?(?:\*/|\Z))', re.DOTALL
)
_COMMA_HINT: Final = " Inside {...}, put an amount that has a comma in quotes."
_HINTS: Final = {
    r"\*:": ': write "*" in quotes',
    r".*reset: *[@*]": ": write a reset that starts with @ or * in quotes",
    "```": ": remove the Markdown fence",
    r"(?:.*[\s,{])?/[/*]": ": a comment starts with #",
    r".*:\xa0": ": after a colon, type a plain space, not a no-break space",
    r"\t": ": indent with spaces, not tabs",
}
# For a message that quotes such text.
_VALUE_HINTS: Final = {
    r"\\xa0": r" (\xa0 is a no-break space: type a plain one)",
    r"'// | // ?\w|[' ]/\* ": " (a comment starts with #)",
}
_FLAGS: Final = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class FileError(ValueError):
    """A fault in a limits file, which says where it is."""


@dataclass(slots=True)
class Node:
    source: str
    line: int
    value: "str | list[Node] | dict[str, tuple[Node, Node]]"
    quoted: bool = False
    size: int = 1

    def error(self, message: str) -> FileError:
        hints = (hint for text, hint in _VALUE_HINTS.items() if re.search(text, message))
        return FileError(f"{self.source}:{self.line}: {message}{next(hints, '')}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Give this line to the errors of checks that know nothing of files."""
        try:
            yield
        except FileError:
            raise
        except (ValueError, TypeError) as error:
            raise self.error(str(error)) from None

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in ("", "~", "null", "Null", "NULL")

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"expected a single value, not {self._described()}")
        return self.value

    def flag(self) -> bool:
        if self.text().lower() not in _FLAGS:
            raise self.error(f"expected true or false, not {self._described()}")
        return _FLAGS[self.text().lower()]

    def items(self) -> "list[Node]":
        if not isinstance(self.value, list):
            raise self.error(f"expected a list, not {self._described()}")
        return self.value

    def pairs(self) -> "list[tuple[Node, Node]]":
        if self.is_null:
            return []
        if not isinstance(self.value, dict):
            raise self.error(f"expected 'name: value' pairs, not {self._described()}")
        return list(self.value.values())

    def fields(self, known: Collection[str]) -> "dict[str, Node]":
        for key, _ in self.pairs():
            if (name := key.text()) not in known:
                # {amount: 1,000} has the key 000.
                hint = _COMMA_HINT if name.isdigit() else suggestion(name[:100].lower(), known)
                raise key.error(f"unknown key {name[:100]!r}.{hint}")
        return {key.text(): value for key, value in self.pairs()}

    def _described(self) -> str:
        if isinstance(self.value, str):
            return repr(self.value[:100])
        return "a list" if isinstance(self.value, list) else "'name: value' pairs"


def parse(source: str, data: bytes) -> Node:
    if len(data) > MAX_BYTES:
        raise FileError(f"{source}: a limits file is at most {MAX_BYTES >> 20} MiB")
    encoding = json.detect_encoding(data)  # YAML's rules for this are the same
    try:
        text = re.sub("\r\n?", "\n", data.decode(encoding))
        _refuse_json_comments(source, text)
        return _Builder(source, _events(text)).document()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise FileError(f"{source}:{line}: this is not {encoding} text: save it as UTF-8") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise FileError(f"{source}:{line}: stray character U+{error.character:04X}") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(source, text, error) from None


def _refuse_json_comments(source: str, text: str) -> None:
    """YAML would take such a comment for a part of the next key, and so of an id."""
    if not text.lstrip().startswith(("{", "/")):
        return
    first = next((m for m in _JSON_STRING_OR_COMMENT.finditer(text) if m["comment"]), None)
    if first is None:
        return
    bare = _JSON_STRING_OR_COMMENT.sub(lambda match: " " if match["comment"] else match[0], text)
    # Only if the rest is JSON, trailing commas aside: in YAML, /* is a fine name for a resource.
    if _is_json(re.sub(r",(?=\s*[]}])", "", bare)):
        line = text.count("\n", 0, first.start()) + 1
        raise FileError(
            f"{source}:{line}: JSON has no {first[0][:2]} comments: remove it, or write it as in "
            "YAML, where a comment starts with #"
        )


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str, object_pairs_hook=lambda pairs: None)
    except (ValueError, RecursionError):
        return False
    return True


def _syntax_error(source: str, text: str, error: yaml.MarkedYAMLError) -> FileError:
    at = error.problem_mark.line if error.problem_mark else 0
    message = f"{source}:{at + 1}: {error.problem}"
    if error.context_mark is not None:
        message += f", {error.context} from line {error.context_mark.line + 1}"
    nearby = "\n".join(text.split("\n")[max(0, at - 1) : at + 1])
    hints = (hint for start, hint in _HINTS.items() if re.search(f"(?m)^ *{start}", nearby))
    return FileError(message + next(hints, ""))


def _events(text: str) -> Iterator[tuple[int, Any]]:
    """YAML's parser is lazy, so a limit stops it early. It misreads some JSON, such as emoji."""
    if not _is_json(text):
        events: Iterator[Any] = yaml.parse(text, _LOADER)
        yield from ((event.start_mark.line + 1, event) for event in events)
        return
    brackets = {
        "{": yaml.MappingStartEvent(None, None, True),
        "[": yaml.SequenceStartEvent(None, None, True),
        **dict.fromkeys("]}", yaml.CollectionEndEvent()),
    }
    line, position = 1, 0
    for match in _JSON_TOKEN.finditer(text):
        line, position = line + text.count("\n", position, match.start()), match.start()
        style = '"' if match[0][0] == '"' else None
        value = json.loads(match[0]) if style else match[0]
        scalar = yaml.ScalarEvent(None, None, (True, True), value, style=style)
        yield line, brackets.get(match[0], scalar)


class _Builder:
    def __init__(self, source: str, events: Iterator[tuple[int, Any]]) -> None:
        wanted = (yaml.NodeEvent, yaml.CollectionEndEvent)
        self._events = (each for each in events if isinstance(each[1], wanted))
        self._source = source
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def document(self) -> Node:
        documents = (node for node in self._nodes(depth=0) if not node.is_null)
        if (first := next(documents, None)) is None:
            raise FileError(f"{self._source}: the file is empty; write {{}} if that is meant")
        for second in documents:
            raise second.error("a second document starts here, and the file may hold only one")
        return first

    def _nodes(self, depth: int) -> Iterator[Node]:
        """Up to the end of the collection that is open."""
        for line, event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield self._node(Node(self._source, line, ""), event, depth)

    def _node(self, node: Node, event: Any, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise node.error(f"nested more than {MAX_NESTING} deep")
        is_alias, before = isinstance(event, yaml.AliasEvent), self._values
        if is_alias and event.anchor not in self._anchors:
            hint = suggestion(event.anchor, self._anchors)
            raise node.error(f"the alias *{event.anchor} has no anchor before it.{hint}")
        self._values += self._anchors[event.anchor].size if is_alias else 1
        if self._values > MAX_VALUES:
            raise node.error(f"more than {MAX_VALUES:,} values, with aliases expanded")
        if is_alias:
            return self._anchors[event.anchor]
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:str"):
            raise node.error(f"tags such as {event.tag} have no meaning in a limits file")
        if isinstance(event, yaml.ScalarEvent):
            node.value, node.quoted = event.value, bool(event.style or event.tag)
        elif isinstance(event, yaml.SequenceStartEvent):
            node.value = list(self._nodes(depth + 1))
        else:
            node.value = _mapping(self._nodes(depth + 1))
        node.size = self._values - before
        if event.anchor:
            self._anchors[event.anchor] = node
        return node


def _mapping(nodes: Iterator[Node]) -> dict[str, tuple[Node, Node]]:
    own: dict[str, tuple[Node, Node]] = {}
    merged: dict[str, tuple[Node, Node]] = {}
    for key, value in zip(nodes, nodes, strict=False):
        name = key.text()
        if name == "<<" and not key.quoted:
            for base in value.value if isinstance(value.value, list) else [value]:
                for pair in base.pairs():
                    merged.setdefault(pair[0].text(), pair)
        elif name in own:
            raise key.error(f"duplicate key {name[:100]!r}, first on line {own[name][0].line}")
        else:
            own[name] = key, value
    return merged | own
