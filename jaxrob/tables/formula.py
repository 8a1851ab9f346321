"""The ``( | )`` and ``offset()`` layer of an lme4 formula. formulaic reads what is left."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

_QUOTED = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"")
_EXAMPLE = "Write it like 'y ~ x + (1 | group)'."


class Pattern(NamedTuple):
    """The structure of a covariance."""

    name: str  # "diag", "cs" or "ar1"
    equal: bool  # whether the effects share one variance


@dataclass(frozen=True)
class RandomTerm:
    """``(effects | groups)``, or with ``||`` when the effects are not correlated."""

    effects: str
    groups: tuple[str, ...]  # columns whose combinations are the levels
    correlated: bool
    pattern: Pattern | None = None

    @property
    def name(self) -> str:
        """The grouping factor's name."""
        return ":".join(self.groups)


@dataclass(frozen=True)
class MixedFormula:
    """The parts of a formula."""

    response: str
    fixed: str
    offsets: tuple[str, ...]
    random: tuple[RandomTerm, ...]


def parse_formula(formula: str) -> MixedFormula:
    """Split an lme4 formula into its parts."""
    if not isinstance(formula, str):
        raise ValueError(f"The formula is a {type(formula).__name__}, not a string. {_EXAMPLE}")
    try:
        return _parse(formula)
    except ValueError as error:
        raise ValueError(f"The formula {formula!r} {error}") from None


@functools.lru_cache(maxsize=256)
def _parse(formula: str) -> MixedFormula:
    sides = _split(formula.replace("\n", " "), "~")
    if len(sides) != 2 or not all(sides):
        raise ValueError(f"needs one '~', with the response before it and terms after. {_EXAMPLE}")
    fixed, offsets, random = [], [], list[RandomTerm]()
    for sign, term in _signed_terms(sides[1]):
        bars = _split(term[1:-1], "|") if _is_enclosed(term) else []
        is_offset = term.startswith("offset") and _is_enclosed(term[6:].lstrip())
        wrapped = re.fullmatch(r"(us|diag|cs|ar1)\s*(\(.*\|.*\))", term)
        structured = wrapped if wrapped and _is_enclosed(wrapped[2]) else None
        if sign == "-" and (is_offset or structured or len(bars) > 1):
            raise ValueError(f"subtracts {term}, which can only be added. Write '+' before it.")
        if len(bars) > 1:
            random.extend(_random_terms(term, bars))
        elif is_offset:
            offsets.append(f"I{term[6:].lstrip()}")
        elif structured:
            random.extend(_structured_terms(term, structured[1], structured[2][1:-1]))
        elif "|" in _QUOTED.sub("", term) and not re.match(r"(I|C|np\.\w+)\(|\{", term):
            raise ValueError(
                f"has a '|' in {term!r}. Put each random term in its own parentheses and add it "
                "with '+', like 'y ~ x + (1 | group)', or inside diag(), cs() or ar1()."
            )
        else:
            fixed.append(f"{sign} {term}")
    return MixedFormula(sides[0], " ".join(["1", *fixed]), tuple(offsets), tuple(random))


def _signed_terms(text: str) -> Iterator[tuple[str, str]]:
    for position, summand in enumerate(_split(text, "+")):
        for order, term in enumerate(_split(summand, "-")):
            if term:
                yield "-" if order else "+", term
            elif order or (position and not summand):
                raise ValueError("has a '+' or '-' with no term after it. Remove it.")


def _random_terms(term: str, bars: list[str]) -> Iterator[RandomTerm]:
    effects, *between, groups = bars
    if not effects or not groups or between not in ([], [""]):
        raise ValueError(
            f"has a malformed term {term}. Write it like (1 | g), (x | g) or (x || g)."
        )
    for names in _groupings(groups):
        yield RandomTerm(effects, names, correlated=not between)


def _structured_terms(term: str, name: str, inside: str) -> Iterator[RandomTerm]:
    """As in lme4, only ar1 has equal variances unless ``hom`` says otherwise."""
    bar, *options = _split(inside, ",")
    hom = re.fullmatch(r"hom\s*=\s*(T|TRUE|True|F|FALSE|False)", ",".join(options))
    if len(_split(bar, "|")) != 2 or (options and (not hom or name == "us")):
        raise ValueError(
            f"has a malformed term {term}. Write it like cs(0 + f | g) or cs(0 + f | g, hom=True)."
        )
    pattern = Pattern(name, hom[1][0] == "T" if hom else name == "ar1")
    for random in _random_terms(term, _split(bar, "|")):
        yield random if name == "us" else replace(random, pattern=pattern)


def _groupings(text: str) -> list[tuple[str, ...]]:
    """Expand a/b to a and a:b."""
    if len(parts := _split(text, "/")) > 1:
        found: list[tuple[str, ...]] = []
        for part in parts:
            outer = found[-1] if found else ()
            found += [outer + names for names in _groupings(part)]
        return found
    if len(parts := _split(text, ":")) > 1:
        return [sum((_groupings(part)[-1] for part in parts), ())]
    if _is_enclosed(text):
        return _groupings(text[1:-1].strip())
    name = re.fullmatch(r"(?:(?:C|factor)\(\s*)?(`[^`]+`|[^\s+*()`-]+)\s*\)?", text)
    if not name:
        raise ValueError(
            f"groups by {text!r}. After '|' write columns joined by ':' or '/', with backticks "
            "around an unusual name; give crossed factors a term each, like (1 | a) + (1 | b)."
        )
    return [(name[1].strip("`"),)]


def _depths(text: str) -> list[int]:
    """How deep in brackets or quotes the text is after each character."""
    masked = _QUOTED.sub(lambda quoted: "(" + "_" * (len(quoted[0]) - 2) + ")", text)
    depth, depths = 0, []
    for character in masked:
        depth += (character in "([{") - (character in ")]}")
        depths.append(depth)
        if depth < 0:
            break
    if depth:
        raise ValueError(f"has unbalanced parentheses. {_EXAMPLE}")
    return depths


def _split(text: str, separator: str) -> list[str]:
    cuts = [i for i, depth in enumerate(_depths(text)) if not depth and text[i] == separator]
    return [text[i + 1 : j].strip() for i, j in zip([-1, *cuts], [*cuts, len(text)], strict=True)]


def _is_enclosed(text: str) -> bool:
    return text.startswith("(") and text.endswith(")") and 0 not in _depths(text)[:-1]
