"""NumPy's run of a traced program, against XLA's."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from numpy.testing import assert_allclose

import jaxrob
from jaxrob import datasets, models
from jaxrob.numerics.compiling import compiled
from jaxrob.numerics.programs import program
from jaxrob.numerics.programs.interpreter import Routine
from tests.helpers import SLEEP, compilations

EDGES = np.array([-np.inf, -7.5, -1.0, 0.0, 0.3, 1.0, 2.5, 40.0, np.inf, np.nan])
WHOLE = np.array([-7, -1, 0, 1, 2, 3, 5, 99])
CUBE = np.random.default_rng(0).normal(size=(3, 4, 4))
UPDATES = ("set", "add", "max", "min", "mul")
POSITIVE = np.array([0.01, 0.3, 1.0, 2.5, 40.0])
UNARY = """abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh exp exp2 expm1 floor
isfinite log log1p negative round sign sin sinh sqrt square tan tanh"""


def loops(x):
    def halve(value):
        return lax.while_loop(lambda v: v.sum() > 1, lambda v: v / 2, value)

    def step(total, row):
        return total + row, total * row

    branches = [jnp.sin, jnp.cos]
    return (
        jax.vmap(halve)(jnp.abs(x) * jnp.arange(3.0)[:, None, None]),
        lax.scan(step, x[0], x, reverse=True),
        [lax.switch((x[0, 0, 0] * 0).astype(int) + which, branches, x) for which in (-1, 0, 5)],
    )


def factorisations(x):
    square = x @ x.mT
    sides = [
        lax.linalg.triangular_solve(x, x[::-1], left_side=left, lower=lower, transpose_a=turned)
        for left in (True, False)
        for lower in (True, False)
        for turned in (True, False)
    ]
    values, vectors = jnp.linalg.eigh(square)
    return (
        jnp.linalg.inv(x),
        jnp.linalg.slogdet(x),
        jnp.isfinite(jnp.linalg.inv(0 * x[0])).all(),
        jnp.linalg.cholesky(square * jnp.array([1.0, -1.0, 1.0])[:, None, None])[:, -1],
        jnp.linalg.eigvalsh(square * jnp.nan),
        jnp.linalg.qr(x[:, :, :2]),
        values,
        vectors**2,
        sides,
    )


def indexing(x, places):
    rows = places[:4].reshape(2, 2)
    return [
        [x.at[places].get(mode=mode), x.at[:, rows, 1:3].get(mode=mode)]
        + [getattr(x.at[:, places], how)(2.0, mode=mode) for how in UPDATES]
        + [jax.vmap(lambda row, i, mode=mode: row.at[i].add(row[i], mode=mode))(x, places[2:5])]
        for mode in ("fill", "clip")
    ] + [
        lax.dynamic_slice(x, (places[0], places[3], places[-1]), (2, 2, 2)),
        lax.dynamic_update_slice(x, x[:2, :2, :1], (places[-1], places[3], places[0])),
    ]


CASES = {
    "one argument": (lambda x: [getattr(jnp, name)(x) for name in UNARY.split()], EDGES),
    "two arguments": (
        lambda x: [
            f(x, x[:, None]) for f in (jnp.maximum, jnp.minimum, jnp.divide, jnp.less, jnp.fmod)
        ],
        EDGES,
    ),
    "powers": (
        lambda x: (x**3, x**-2, x**0, jnp.abs(x) ** 0.7, lax.rsqrt(x), lax.logistic(x)),
        EDGES,
    ),
    "conversions": (
        lambda x: (x.astype(int), x.astype("int32"), x.astype(bool), x.view(int)),
        EDGES,
    ),
    "whole numbers": (
        lambda k: (k // 2, k % 3, lax.div(k, 2), ~k & 6 | 1, k.clip(0, 3) / 2),
        WHOLE,
    ),
    "orders": (
        lambda x: (
            jnp.argsort(x[::-1]),
            x.argmax(),
            x.max(),
            jnp.searchsorted(x, x),
            x[:0].max(initial=1),
        ),
        EDGES,
    ),
    "special functions": (
        lambda x: (
            [
                f(x)
                for f in (special.gammaln, special.digamma, special.erf, special.erfcx, special.i0e)
            ],
            [special.ndtri(x / 50), special.log_ndtr(-x), special.polygamma(1, x)],
            [special.gammainc(x, 2.0), special.gammaincc(x, 2.0), special.betainc(x, 2.0, 0.4)],
        ),
        POSITIVE,
    ),
    "shapes": (
        lambda x: (
            lax.pad(x, 9.0, [(1, -1, 0), (-1, 2, 1), (0, 0, 2)]),
            [
                x[::2, 1:, ::-1],
                jnp.tile(x, (1, 2, 1)),
                jnp.split(x, [1], 2),
                jnp.unstack(x, axis=1),
            ],
            [
                jnp.einsum("aij,ajk->kia", x, x),
                jnp.einsum("aij,bji", x, x),
                x.prod(1),
                (x > 0).any(2),
            ],
            [lax.cumsum(x, 1, reverse=True), lax.cummax(x, 2), jnp.eye(4) * x],
        ),
        CUBE,
    ),
    "indexing": (indexing, CUBE, WHOLE),
    "factorisations": (factorisations, CUBE),
    "loops": (loops, CUBE),
    "derivatives": (jax.grad(lambda x: jnp.linalg.solve(x[0], x[1, :, ::2]).sum()), CUBE),
}


@pytest.mark.parametrize("name", CASES)
def test_operations_give_what_xla_gives(name):
    function, *arguments = CASES[name]
    routine = pickle.loads(pickle.dumps(Routine.of(jax.make_jaxpr(function)(*arguments))))
    expected = jax.tree.leaves(jax.jit(function)(*arguments))
    for place, (ours, theirs) in enumerate(
        zip(routine.within(60, arguments), expected, strict=True)
    ):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), place
        assert_allclose(ours, theirs, rtol=1e-10, atol=1e-14, err_msg=str(place))


def test_first_fits_compile_nothing_and_later_ones_agree(monkeypatch):
    def both():
        mixed = jaxrob.fit_mixed(SLEEP, datasets.sleepstudy(), seed=3)
        line = models.regression("log.light ~ log.Te", datasets.stars_cyg()[:-16])
        return [*mixed.params, *mixed.components, *line.params, *line.bse]

    with compilations(counts_traces=False) as seen:
        first = both()
    assert not seen
    monkeypatch.setattr(program, "PATIENCE", 0)
    assert_allclose(both(), first, rtol=1e-8)


def test_a_long_loop_is_given_up_and_compiled():
    @compiled()
    def total(count):
        return lax.fori_loop(0, count, lambda i, so_far: so_far + i, 0)

    with compilations(counts_traces=False) as seen:
        assert int(total(10)) == 45 and not seen
        assert int(total(10**8)) == 10**8 * (10**8 - 1) // 2 and seen


def test_what_numpy_lacks_is_compiled():
    draw = compiled()(lambda seed: jax.random.normal(jax.random.key(seed)))
    assert draw(1) == pytest.approx(jax.random.normal(jax.random.key(1)))
