"""The text of a formula as a tree, with R's precedence and with R's or Python's spelling.

As in R, one grammar reads the whole formula. Whether ``a + b`` joins two terms or adds two columns
depends on where it stands, which `terms` and `expressions` decide.
"""

import ast
import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

_LETTER = r"[A-Za-z_]|[^\x00-\x7f\s]"  # not \w, which lacks the accents that follow a letter
_TOKEN = re.compile(
    rf"""(?:\s|\b\w+::)*(?:  # R's package:: before a function is skipped
        (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)L?
      | (?P<name>(?:{_LETTER})(?:{_LETTER}|[\d.])*)
      | `(?P<quoted>[^`]+)`
      | (?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")
      | (?P<sign>%in%|%/%|%%|\*\*|//|\|\||&&|[<>=!]=|\S)
    )""",
    re.VERBOSE,
)

# From the loosest binding to the tightest. Python's // and % keep their own place, beside *.
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_LEVELS = [
    ("|", "||"),
    ("&", "&&"),
    ("prefix !",),
    _COMPARISONS,
    ("+", "-"),
    ("*", "/", "//", "%"),
    ("%in%", "%%", "%/%"),
    (":",),
    ("prefix +", "prefix -", "prefix ~"),
    ("^", "**"),
]
_BINDING = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_DEEPEST = 50  # brackets and prefixes inside each other, well within Python's stack


@dataclass(frozen=True, kw_only=True)
class Node:
    """A part of a formula. Two are equal if they mean the same, however they were typed."""

    text: str = field(default="", compare=False)
    enclosed: bool = field(default=False, compare=False)  # in its own parentheses

    @property
    def label(self) -> str:
        """Its name in results: spaced as Python would, unless it is not Python."""
        if "^" in self.text:
            return self.text
        quoted = re.findall(r"`[^`]*`", self.text)
        try:
            spaced = ast.unparse(ast.parse(re.sub(r"`[^`]*`", "__quoted__", self.text)))
        except SyntaxError, ValueError:
            return self.text
        return re.sub("__quoted__", lambda match: quoted.pop(0) if quoted else match[0], spaced)


@dataclass(frozen=True)
class Constant(Node):
    """A number, or text in quotes."""

    value: Any


@dataclass(frozen=True)
class Name(Node):
    """A column, a function or a named constant. It may hold dots, like ``age.yr`` or ``np.log``."""

    name: str

    @property
    def label(self) -> str:
        return self.name


@dataclass(frozen=True)
class Operation(Node):
    """An operator and its operands. "list" builds ``[a, b]``, and "index" is ``a[b]``."""

    sign: str
    operands: tuple[Node, ...]


@dataclass(frozen=True)
class Attribute(Node):
    """``owner.name``, where the owner is not a bare name."""

    owner: Node
    name: str


@dataclass(frozen=True)
class Call(Node):
    """A function or a method, with its arguments by position and by name."""

    function: Node
    arguments: tuple[Node, ...]
    options: tuple[tuple[str, Node], ...] = ()

    def calls(self, *names: str) -> bool:
        """Whether the function has one of these names."""
        return isinstance(self.function, Name) and self.function.name in names


@dataclass(frozen=True)
class Python(Node):
    """A lambda, a dict or a slice. It reads no column, and Python evaluates it."""

    source: str


class _Token(NamedTuple):
    kind: str
    value: str
    start: int
    end: int


class _Parser:
    """Precedence climbing: each call reads as far as the operators bind tightly enough."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = _tokens(text)
        self.place = 0
        self.depth = 0

    @property
    def next(self) -> _Token:
        return self.tokens[self.place]

    def take(self) -> _Token:
        token = self.next
        if token.kind == "end":
            raise self.unexpected()
        self.place += 1
        return token

    def accept(self, sign: str) -> bool:
        found = self.next[:2] == ("sign", sign)
        self.place += found
        return found

    def expect(self, sign: str) -> None:
        if not self.accept(sign):
            raise self.unexpected()

    def since(self, start: int) -> str:
        return self.text[start : self.tokens[self.place - 1].end]

    def unexpected(self) -> ValueError:
        last = self.tokens[self.place - 1]
        is_over = self.next.kind == "end" or self.next[:2] in (("sign", ")"), ("sign", "|"))
        if last.kind == "sign" and last.value in _BINDING and is_over:
            return ValueError(f"has a {last.value!r} with no term after it. Remove it, or add one.")
        return ValueError(
            f"cannot be read at {self.text[self.next.start :] or 'its end'!r}. Join terms with "
            "'+', ':' or '*', and put backticks around a name that has spaces or signs."
        )

    def expression(self, loosest: int = 0) -> Node:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise ValueError(f"nests more than {_DEEPEST} deep. Compute a part of it in the table.")
        start = self.next.start
        left = self.operand()
        while self.next.kind == "sign" and _BINDING.get(self.next.value, -1) >= loosest:
            sign = self.take().value
            # Powers group from the right, and everything else from the left.
            right = self.expression(_BINDING[sign] + (sign not in ("^", "**")))
            if sign in _COMPARISONS and self.next.value in _COMPARISONS:
                raise ValueError("chains two comparisons. Write them like 0 < x & x < 1.")
            left = Operation(sign.replace("**", "^"), (left, right), text=self.since(start))
        self.depth -= 1
        return left

    def operand(self) -> Node:
        start = self.next.start
        prefix = f"prefix {self.next.value}"
        if self.next.kind == "sign" and prefix in _BINDING:
            sign = self.take().value
            return Operation(sign, (self.expression(_BINDING[prefix]),), text=self.since(start))
        node = self.atom()
        while (longer := self.suffixed(node)) is not None:
            node = replace(longer, text=self.since(start))
        return node

    def atom(self) -> Node:
        kind, value, start, _ = self.next
        if kind in ("number", "text"):
            self.take()
            return Constant(_literal(kind, value), text=value)
        if kind in ("name", "quoted"):
            self.take()
            if value == "lambda" and self.next.kind == "name":
                return self.verbatim(start, until=",")
            return Name(value, text=self.since(start))
        if self.accept("("):
            inner = self.expression()
            if self.accept(","):
                return Operation("list", (inner, *self.items(")")), text=self.since(start))
            self.expect(")")
            return replace(inner, enclosed=True)
        if self.accept("["):
            return Operation("list", self.items("]"), text=self.since(start))
        self.expect("{")
        if self.tokens[self.place + 1].value == ":":
            self.place -= 1
            return self.verbatim(start, until=",")
        inner = self.expression()
        self.expect("}")
        return Call(Name("I"), (inner,), text=inner.text)  # formulaic's {x} is I(x)

    def suffixed(self, node: Node) -> Node | None:
        """``node`` with the call, attribute or index that follows it, if one does."""
        if self.accept("("):
            return self.call(node)
        if self.accept("."):
            for name in self.take().value.split("."):
                node = Attribute(node, name)
            return node
        if not self.accept("["):
            return None
        start = self.next.start
        if re.match(r"[-\d\s,:]+\]", self.text[start:]):
            index: Node = Python(f"np.s_[{self.verbatim(start, until=']').source}]")
        else:
            index = self.expression()
        self.expect("]")
        return Operation("index", (node, index))

    def call(self, function: Node) -> Node:
        arguments = []
        options = {}
        while not self.accept(")"):
            if self.next.kind == "name" and self.tokens[self.place + 1][:2] == ("sign", "="):
                name = self.take().value.replace(".", "_")  # R's na.rm is our na_rm
                if name in options:
                    raise ValueError(f"gives {name}= twice. Keep one.")
                self.take()
                options[name] = self.expression()
            else:
                arguments.append(self.expression())
            if self.next.value != ")":
                self.expect(",")
        return Call(function, tuple(arguments), tuple(options.items()))

    def items(self, closer: str) -> tuple[Node, ...]:
        items = []
        while not self.accept(closer):
            items.append(self.expression())
            if self.next.value != closer:
                self.expect(",")
        return tuple(items)

    def verbatim(self, start: int, until: str) -> Python:
        """The text from ``start`` up to the sign ``until``, or to the end of its brackets."""
        depth = 0
        while depth or self.next.kind != "sign" or self.next.value not in until + ")]}":
            kind, value, *_ = self.take()
            if kind == "sign":
                depth += (value in _CLOSERS) - (value in _CLOSERS.values())
        return Python(self.since(start), text=self.since(start))


def parse_sides(formula: str) -> tuple[Node, Node]:
    """What stands to the left of the ``~``, and to its right."""
    parser = _Parser(" ".join(formula.splitlines()))
    signs = [token.value for token in parser.tokens if token.kind == "sign"]
    if any(signs.count(opener) != signs.count(closer) for opener, closer in _CLOSERS.items()):
        raise ValueError("has unbalanced parentheses. Close each one that it opens.")
    one_tilde = ValueError("needs one '~', with the response before it and terms after it.")
    if "~" not in signs or "~" in (parser.next.value, parser.tokens[-3].value):
        raise one_tilde
    left = parser.expression()
    parser.expect("~")
    if parser.next[:2] == ("sign", "."):
        raise ValueError("has a '.' for all the other columns. Name them.")
    right = parser.expression()
    if parser.next.kind != "end":
        raise one_tilde if parser.accept("~") else parser.unexpected()
    return left, right


def _tokens(text: str) -> list[_Token]:
    tokens = []
    for match in _TOKEN.finditer(text):
        kind = str(match.lastgroup)
        tokens.append(
            _Token(kind, match[kind], match.start(kind) - (kind == "quoted"), match.end())
        )
    # Two, so that the parser can always look one past the next.
    return tokens + [_Token("end", "", len(text), len(text))] * 2


def _literal(kind: str, value: str) -> Any:
    if kind == "number":
        return int(value) if value.isdigit() and float(value) < 2**53 else float(value)
    return re.sub(r"\\(['\"\\])", r"\1", value[1:-1])
