"""The parts of a formula: its response, and its fixed, random and offset terms."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxrob.formulas.functions import FUNCTIONS
from jaxrob.formulas.syntax import Call, Constant, Name, Node, Operation, parse_sides

Term = tuple[Node, ...]  # the variables that it multiplies; the intercept has none

# A model matrix is dense, and a fit takes time in proportion to the cube of its columns.
MOST_COLUMNS = 2000
FACTOR_FUNCTIONS = ("C", "factor", "as.factor", "ordered", "as.ordered")
_TRUTH = {"T": True, "TRUE": True, "True": True, "F": False, "FALSE": False, "False": False}


class Pattern(NamedTuple):
    """The structure of a covariance."""

    name: str  # "diag", "cs" or "ar1"
    equal: bool  # whether the effects share one variance
    times: tuple[float, ...] = ()  # of the effects of "ar1", once the data have given them


@dataclass(frozen=True)
class RandomTerm:
    """``(effects | groups)``, or with ``||`` when the effects are not correlated."""

    text: str
    effects: tuple[Term, ...]
    groups: tuple[str, ...]  # columns whose combinations are the levels
    correlated: bool
    pattern: Pattern | None = None

    @property
    def name(self) -> str:
        """The grouping factor's name."""
        return ":".join(self.groups)


@dataclass(frozen=True)
class Formula:
    """The parts of a formula. The fixed terms go from the intercept to the highest interactions."""

    response: Node
    fixed: tuple[Term, ...]
    offsets: tuple[Node, ...]
    random: tuple[RandomTerm, ...]


class _Sum(NamedTuple):
    """What a part of the right side stands for."""

    terms: list[Term]
    intercept: bool | None = None  # whether it asks for one, or for none


def parse_formula(formula: str) -> Formula:
    """Read an lme4 formula."""
    if not isinstance(formula, str):
        raise ValueError(
            f"The formula is a {type(formula).__name__}, not a string. Write it like 'y ~ x'."
        )
    try:
        return _parse(formula)
    except ValueError as error:
        raise ValueError(f"The formula {formula!r} {error}") from None
    except RecursionError:
        raise ValueError("The formula is too long to read. Compute a part in the table.") from None


def term_label(term: Term) -> str:
    """A term's name in results."""
    return ":".join(variable.label for variable in term)


@functools.lru_cache(maxsize=256)
def _parse(formula: str) -> Formula:
    response, right = parse_sides(formula)
    fixed = []
    offsets = []
    random = list[RandomTerm]()
    for term in _model_terms(right):
        special = next((node for node in term if _is_special(node)), None)
        if special is None:
            fixed.append(term)
        elif len(term) > 1 or (_is_bar(special) and not special.enclosed):
            raise ValueError(
                f"has {special.text!r} as part of another term. Put each random term in its own "
                "parentheses, and add it or an offset with '+', like 'y ~ x + (1 | group)'."
            )
        elif isinstance(special, Call) and special.calls("offset"):
            offsets.append(special)
        elif isinstance(special, Call):
            random.extend(_structured_terms(special))
        else:
            random.extend(_random_terms(special))
    if (response,) in fixed:
        raise ValueError(f"has its response {response.label!r} on both sides. Remove it from one.")
    return Formula(response, tuple(fixed), tuple(offsets), tuple(random))


def _model_terms(node: Node) -> list[Term]:
    terms, intercept = _expand(node)
    return [()] * (intercept is not False) + sorted(terms, key=len)


def _expand(node: Node) -> _Sum:
    """Wilkinson and Rogers's algebra."""
    match node:
        case Constant(0 | 1 as value):
            return _Sum([], bool(value))
        case Operation("+" | "-"):
            return _expand_sum(node)
        case Operation("^", (base, Constant(int(power)))) if power >= 1:
            return _expand_power(_expand(base), power, node)
        case Operation(":" | "*" | "/" | "%in%" as sign, (left, right)):
            return _expand_product(sign, _expand(left), _expand(right), node)
        case Constant():
            raise _arithmetic(node)
        case Operation("^" | "%" | "%%" | "//" | "%/%"):
            raise _arithmetic(node)
        case Operation(sign) if sign not in ("|", "||", "index") and not node.enclosed:
            raise _arithmetic(node)
    return _Sum([(node,)])


def _expand_sum(node: Node) -> _Sum:
    # A loop, since a sum of many terms is too deep a tree for recursion.
    summands: list[tuple[str, Node]] = []
    first: Node | None = node
    while isinstance(first, Operation) and first.sign in ("+", "-"):
        summands.append((first.sign, first.operands[-1]))
        first = first.operands[0] if len(first.operands) == 2 else None
    if first is not None:
        summands.append(("+", first))

    terms: dict[frozenset[Node], Term] = {}
    intercept = None
    for sign, summand in reversed(summands):
        if isinstance(summand, Operation) and summand.sign == "-" and len(summand.operands) == 1:
            sign = "+" if sign == "-" else "-"
            summand = summand.operands[0]
        part = _expand(summand)
        if part.intercept is not None:
            intercept = part.intercept == (sign == "+")
        for term in part.terms:
            if sign == "+":
                terms.setdefault(frozenset(term), term)
            elif any(map(_is_special, term)):
                raise ValueError(f"subtracts {summand.text}, which can only be added. Write '+'.")
            else:
                terms.pop(frozenset(term), None)
    return _Sum(_distinct(terms.values()), intercept)


def _expand_product(sign: str, left: _Sum, right: _Sum, node: Node) -> _Sum:
    asked = {left.intercept, right.intercept}
    if not left.terms or not right.terms or (True in asked and sign != "*"):
        raise _arithmetic(node)
    if sign in (":", "*"):
        crossed = _distinct(first + second for first in left.terms for second in right.terms)
        terms = crossed if sign == ":" else left.terms + right.terms + crossed
    elif sign == "/":
        terms = left.terms + [sum(left.terms, ()) + term for term in right.terms]
    else:
        terms = [term + sum(right.terms, ()) for term in left.terms]
    return _Sum(_distinct(terms), False if False in asked else None)


def _expand_power(base: _Sum, power: int, node: Node) -> _Sum:
    # R reads x^2 as x, which is never what was meant.
    if len(base.terms) < 2:
        raise _arithmetic(node)
    terms = base.terms
    for _ in range(min(power, len(base.terms)) - 1):
        terms = _distinct(first + second for first in base.terms for second in terms)
    return _Sum(terms, base.intercept)


def _distinct(terms: Iterable[Term]) -> list[Term]:
    """Without repeats, of a variable in a term or of a term in any order."""
    found: dict[frozenset[Node], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
        if len(found) > MOST_COLUMNS:
            raise ValueError(f"has more terms than the limit of {MOST_COLUMNS:,}. Use fewer.")
    return list(found.values())


def _arithmetic(node: Node) -> ValueError:
    example = "2 * x" if isinstance(node, Constant) else node.text
    return ValueError(
        f"has {node.text!r} among its terms, where signs join terms and do no arithmetic. Put a "
        f"calculation inside I(), like I({example})."
    )


def _is_bar(node: Node) -> bool:
    return isinstance(node, Operation) and node.sign in ("|", "||")


def _is_special(node: Node) -> bool:
    """Whether it is a random term or an offset. Without a bar, cs() is a cubic spline."""
    if not isinstance(node, Call):
        return _is_bar(node)
    # Any function that cannot take a logical "or" is meant as the structure of a random term.
    is_unknown = isinstance(node.function, Name) and "." not in node.function.name
    is_structure = node.calls("cs") or (is_unknown and not node.calls(*FUNCTIONS))
    return node.calls("offset") or (is_structure and any(map(_is_bar, node.arguments)))


def _random_terms(bar: Node) -> Iterator[RandomTerm]:
    assert isinstance(bar, Operation)
    left, right = bar.operands
    effects = tuple(_model_terms(left))
    if any(_is_special(node) for term in effects for node in term):
        raise ValueError(
            f"has a malformed term ({bar.text}). Write it like (1 | g), (x | g) or (x || g)."
        )
    for groups in _groupings(right):
        yield RandomTerm(bar.text, effects, groups, correlated=bar.sign == "|")


def _structured_terms(call: Call) -> Iterator[RandomTerm]:
    """As in lme4, only ar1 has equal variances unless ``hom`` says otherwise."""
    name = call.function.label
    if name not in ("us", "diag", "cs", "ar1"):
        raise ValueError(f"has {call.text}. A random term may stand inside diag(), cs() or ar1().")
    match call.arguments, call.options:
        case (Operation("|") as bar,), ():
            equal = name == "ar1"
        case (Operation("|") as bar,), (("hom", Name(hom)),) if name != "us" and hom in _TRUTH:
            equal = _TRUTH[hom]
        case _:
            raise ValueError(
                f"has a malformed term {call.text}. Write it like cs(0 + f | g) or "
                "cs(0 + f | g, hom=True)."
            )
    for term in _random_terms(bar):
        yield term if name == "us" else replace(term, pattern=Pattern(name, equal))


def _groupings(node: Node) -> list[tuple[str, ...]]:
    """The columns of each grouping factor: a/b stands for a and a:b."""
    match node:
        case Name(name) | Call(Name("Q"), (Constant(str(name)),)):
            return [(name,)]
        case Call(_, (inner,), ()) if node.calls(*FACTOR_FUNCTIONS):
            return _groupings(inner)
        case Operation("/" | ":" as sign, (left, right)):
            outer = _groupings(left)
            inner_groups = _groupings(right)
            within = [tuple(dict.fromkeys(outer[-1] + groups)) for groups in inner_groups]
            return outer + within if sign == "/" else within[-1:]
    raise ValueError(
        f"groups by {node.text!r}. After '|' write columns joined by ':' or '/', with backticks "
        "around an unusual name; give crossed factors a term each, like (1 | a) + (1 | b)."
    )
