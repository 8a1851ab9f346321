"""From text to terms."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxrob.formulas.fixed import predictors
from jaxrob.formulas.terms import parse_formula, term_label
from jaxrob.mixed.setup.frame import read_frame
from tests.helpers import table

DATA = table("formula_table")


def labels(terms):
    return " + ".join(term_label(term) or "1" for term in terms)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(1|g)", [("1", "g", True)]),
        ("(x || g)", [("1 + x", "g", False)]),
        ("(0 + f | g)", [("f", "g", True)]),
        ("(1 | a/b/c)", [("1", "a", True), ("1", "a:b", True), ("1", "a:b:c", True)]),
        ("(1 | a:b) + (x - 1 | `my | id`)", [("1", "a:b", True), ("x", "my | id", True)]),
        ("(log(x) | C(site.id))", [("1 + log(x)", "site.id", True)]),
    ],
)
def test_random_terms(text, expected):
    terms = parse_formula(f"y ~ {text}").random
    assert [(labels(term.effects), term.name, term.correlated) for term in terms] == expected


def test_fixed_terms_and_offsets():
    parts = parse_formula("log(y) ~ (a + b):c + (1 | g) - 1 + offset(log(n - 1)) + I((u | v) + 1)")
    assert [node.label for node in (parts.response, *parts.offsets)] == [
        "log(y)",
        "offset(log(n - 1))",
    ]
    assert labels(parts.fixed) == "I((u | v) + 1) + a:c + b:c"


def test_a_term_is_the_same_however_it_is_typed():
    assert labels(parse_formula("y ~ a*b + I(x^2) - b:a - I( (x)**2 )").fixed) == "1 + a + b"


def test_a_long_sum_is_read_and_an_explosion_is_refused():
    names = [f"x{i}" for i in range(1500)]
    assert len(parse_formula("y ~ " + " + ".join(names)).fixed) == 1501
    with pytest.raises(ValueError, match="the limit of 2,000"):
        parse_formula("y ~ " + " * ".join(names[:40]))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y + (1 | g)", "needs one '~'"),
        ("~ x + (1 | g)", "needs one '~'"),
        ("y ~ x + (1 | g", "unbalanced"),
        ("y ~ x + 1 | g", "own parentheses"),
        ("y ~ x * (1 | g)", "own parentheses"),
        ("y ~ x:offset(z)", "part of another term"),
        ("y ~ x + (1 |)", "no term after"),
        ("y ~ (1 | a | b)", "malformed"),
        ("y ~ (1 | a + b)", "a term each"),
        ("y ~ x - (1 | g)", "only be added"),
        ("y ~ (1 | g) +", "no term after"),
        ("y ~ x/2", r"inside I\(\)"),
        ("y ~ x > 0", r"like I\(x > 0\)"),
        ("y ~ I(0 < x < 1)", "0 < x & x < 1"),
        ("y ~ body mass", "at 'mass'.*backticks"),
        ("y ~ .", "Name them"),
        ("y ~ x + y", "both sides"),
        ("y ~ " + "(" * 99 + "x" + ")" * 99, "nests more than"),
        (None, "not a string"),
    ],
)
def test_malformed(formula, message):
    with pytest.raises(ValueError, match=message):
        parse_formula(formula)


def test_the_columns_that_are_read():
    parts = parse_formula("y ~ a.b + scale(x):C(f, contr.sum) + np.log(`c d`) + Q('e') + yield")
    wanted = ["a.b", "x", "f", "c d", "e", "yield"]
    assert sorted(predictors(parts, [*wanted, "other"])) == sorted(wanted)


CALLS = "C I Q log poly offset ar1 factor mean c cut ns scale relevel ifelse as.numeric"
PIECES = [
    *"xzgft012+-*:/|()^`,~!.[]{}=' <&%",
    *(f"{name}(" for name in CALLS.split()),
    *["||", "(1|g)", "flag", "np.", "%in%", "lambda v:", "TRUE", "NA", "'a'", "1e999", ".mean()"],
]
PLACES = [
    "post ~ {} + (1|g)",
    "{} ~ x + (1|g)",
    "post ~ ({}|g)",
    "post ~ (1|{})",
    "z ~ I({})+(1|g)",
]


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(PLACES), st.lists(st.sampled_from(PIECES), max_size=7))
@example(PLACES[1], ["z|zz"])
@example(PLACES[2], ["Q()"])
def test_any_text_is_read_or_refused_as_a_value_error(place, pieces):
    text = "".join(pieces)
    try:
        frame = read_frame(
            place.format(text + ")" * (text.count("(") - text.count(")"))), DATA, None
        )
    except ValueError as error:
        assert type(error) is ValueError and str(error).endswith((".", "?"))
    else:
        assert abs(frame.fixed.values).max() + abs(frame.response).max() < float("inf")
