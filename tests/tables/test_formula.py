import pytest

from jaxrob.tables.formula import parse_formula
from jaxrob.tables.matrices import required_columns


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(1|g)", [("1", "g", True)]),
        ("(x || g)", [("x", "g", False)]),
        ("(0 + f | g)", [("0 + f", "g", True)]),
        ("(1 | a/b/c)", [("1", "a", True), ("1", "a:b", True), ("1", "a:b:c", True)]),
        ("(1 | a:b) + (x - 1 | `my | id`)", [("1", "a:b", True), ("x - 1", "my | id", True)]),
        ("(log(x) | C(site.id))", [("log(x)", "site.id", True)]),
    ],
)
def test_random_terms(text, expected):
    terms = parse_formula(f"y ~ {text}").random
    assert [(term.effects, term.name, term.correlated) for term in terms] == expected


def test_fixed_terms_and_offsets():
    parts = parse_formula("log(y) ~ (a + b):c + (1 | g) - 1 + offset(log(n - 1)) + I((u | v) + 1)")
    assert (parts.response, parts.offsets) == ("log(y)", ("I(log(n - 1))",))
    assert parts.fixed == "1 + (a + b):c - 1 + I((u | v) + 1)"


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y + (1 | g)", "needs one '~'"),
        ("~ x + (1 | g)", "needs one '~'"),
        ("y ~ x + (1 | g", "unbalanced"),
        ("y ~ x + 1 | g", "own parentheses"),
        ("y ~ x * (1 | g)", "own parentheses"),
        ("y ~ x + (1 |)", "malformed"),
        ("y ~ (1 | a | b)", "malformed"),
        ("y ~ (1 | a + b)", "a term each"),
        ("y ~ x - (1 | g)", "only be added"),
        ("y ~ (1 | g) +", "no term after"),
        (None, "not a string"),
    ],
)
def test_malformed(formula, message):
    with pytest.raises(ValueError, match=message):
        parse_formula(formula)


def test_required_columns():
    terms = "a.b + scale(x):C(f, contr.sum) + np.log(`c d`) + Q('e') + yield"
    wanted = ["a.b", "x", "f", "c d", "e", "yield"]
    assert sorted(required_columns(terms, [*wanted, "other"])) == sorted(wanted)
