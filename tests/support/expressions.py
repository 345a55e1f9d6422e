"""DynamoDB's expression grammar, read strictly and only as far as its rules need."""

import re
from functools import cache, lru_cache
from importlib.metadata import distribution

_TOKEN = re.compile(r"[#:]?\w+|<=|>=|<>|\S", re.ASCII)
_BARE_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_COMPARATORS = ("=", "<>", "<", "<=", ">", ">=")
# Functions, with how many operands each takes.
_PREDICATES = {
    "attribute_exists": 1,
    "attribute_not_exists": 1,
    "attribute_type": 2,
    "begins_with": 2,
    "contains": 2,
}
_CONDITION_FUNCTIONS = {"size": 1}
_UPDATE_FUNCTIONS = {"if_not_exists": 2, "list_append": 2}
_MOST_IN_OPERANDS = 100


class BadExpression(Exception):
    pass


@lru_cache(maxsize=8192)
def parse(parameter, text):
    """`parameter` is its name in the request, such as "UpdateExpression"."""
    return Expression(parameter, text)


@cache
def _reserved_words():
    # Read as a file: to import moto would change how the clients choose a transport.
    path = distribution("moto").locate_file("moto/dynamodb/parsing/reserved_keywords.txt")
    return frozenset(path.read_text().split())


class Expression:
    def __init__(self, parameter, text):
        self._tokens, self._at = _TOKEN.findall(text), 0
        self.placeholders = {token for token in self._tokens if token[0] in "#:"}
        self.operators = 0  # and functions
        self.targets = []  # the paths that it updates or projects, each a tuple of steps
        self.ranges = []  # the bounds of each BETWEEN
        if parameter == "UpdateExpression":
            self._update()
        elif parameter == "ProjectionExpression":
            self.targets = self._list(self._path)
        else:
            self._condition()
        if self._peek():
            self._fail("the end")

    def _update(self):
        actions = {
            "SET": self._assignment,
            "REMOVE": self._path,
            "ADD": self._path_and_value,
            "DELETE": self._path_and_value,
        }
        while clause := self._accept(*actions):
            self.targets += self._list(actions.pop(clause))  # each clause may appear once
        if not self.targets:
            self._fail("a clause")

    def _assignment(self):
        target = self._path()
        self._expect("=")
        self._operand(_UPDATE_FUNCTIONS)
        if self._accept_operator("+", "-"):
            self._operand(_UPDATE_FUNCTIONS)
        return target

    def _path_and_value(self):
        target = self._path()
        if not self._peek().startswith(":"):
            self._fail("a value")
        self._at += 1
        return target

    def _condition(self):
        """Returns whether all of it stands in one pair of parentheses."""
        is_enclosed = self._term()
        while self._accept_operator("AND", "OR"):
            self._term()
            is_enclosed = False
        return is_enclosed

    def _term(self):
        if self._accept("("):
            if self._condition():
                raise BadExpression("redundant parentheses")
            self._expect(")")
            return True
        if self._accept_operator("NOT"):
            self._term()
        elif self._peek() in _PREDICATES:
            self._function(_PREDICATES, _CONDITION_FUNCTIONS)
        else:
            self._comparison()
        return False

    def _comparison(self):
        def operand():
            return self._operand(_CONDITION_FUNCTIONS)

        operand()
        if self._accept_operator(*_COMPARATORS):
            operand()
        elif self._accept_operator("BETWEEN"):
            low = operand()
            self._expect("AND")
            self.ranges.append((low, operand()))
        elif self._accept_operator("IN"):
            self._expect("(")
            if (count := len(self._list(operand))) > _MOST_IN_OPERANDS:
                raise BadExpression(f"IN has {count} operands")
            self._expect(")")
        else:
            self._fail("a comparison")

    def _operand(self, functions):
        """Returns its first token."""
        first = self._peek()
        if first.startswith(":"):
            self._at += 1
        elif first in functions and self._peek(1) == "(":
            self._function(functions, functions)
        else:
            self._path()
        return first

    def _function(self, functions, inner_functions):
        name = self._peek()
        self._at += 1
        self.operators += 1
        self._expect("(")
        if len(self._list(lambda: self._operand(inner_functions))) != functions[name]:
            raise BadExpression(f"{name} has the wrong number of operands")
        self._expect(")")

    def _path(self):
        steps = [self._name()]
        while separator := self._accept(".", "["):
            if separator == ".":
                steps.append(self._name())
                continue
            if not self._peek().isdigit():
                self._fail("an index")
            steps.append(int(self._peek()))
            self._at += 1
            self._expect("]")
        return tuple(steps)

    def _name(self):
        name = self._peek()
        if not (name.startswith("#") or _BARE_NAME.fullmatch(name)):
            self._fail("a name")
        if name.upper() in _reserved_words():
            raise BadExpression(f"{name!r} is a reserved word")
        self._at += 1
        return name

    def _list(self, read):
        found = [read()]
        while self._accept(","):
            found.append(read())
        return found

    def _peek(self, ahead=0):
        at = self._at + ahead
        return self._tokens[at] if at < len(self._tokens) else ""

    def _accept(self, *words):
        word = self._peek().upper()
        if word not in words:
            return None
        self._at += 1
        return word

    def _accept_operator(self, *words):
        word = self._accept(*words)
        self.operators += word is not None
        return word

    def _expect(self, word):
        if not self._accept(word):
            self._fail(repr(word))

    def _fail(self, wanted):
        raise BadExpression(f"syntax: expected {wanted}, not {self._peek()!r}")
