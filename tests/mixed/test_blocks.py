"""The blocked factorisation against dense linear algebra."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from jaxrob.mixed.kernels import blocks
from jaxrob.mixed.setup import cells
from jaxrob.mixed.setup.design import build_problem
from jaxrob.mixed.setup.frame import read_frame
from jaxrob.mixed.setup.tuning import Tuning


def layout_of(formula, rows=120):
    rng = np.random.default_rng(0)
    levels = {
        name: rng.integers(count, size=rows)
        for name, count in zip("abcde", (4, 3, 2, 7, 3), strict=True)
    }
    data = pd.DataFrame({**levels, "x": rng.normal(size=rows), "y": rng.normal(size=rows)})
    return build_problem(read_frame(formula, data, None), Tuning())[0].layout


@pytest.mark.parametrize(
    ("formula", "nested", "is_sparse"),
    [
        ("y ~ x + (x | a/b/c)", 3, False),
        ("y ~ x + (x | d) + (x | a) + (1 | e)", 1, False),
        ("y ~ x + (x | d) + (x | a) + (1 | e)", 1, True),
        ("y ~ 1 + (1 | d) + (1 | a)", 1, True),
        ("y ~ x + (x | a/b) + (x | d) + (1 | e)", 2, False),
    ],
)
def test_matches_a_dense_inverse(formula, nested, is_sparse, monkeypatch):
    if is_sparse:
        monkeypatch.setattr(blocks, "_DENSE_EFFECTS", 0)
        monkeypatch.setattr(cells, "_COST_OF_A_PAIR", 0.1)
        monkeypatch.setattr(cells, "_PAIRS_FOR_EACH_ENTRY", 100)
    layout, rng = layout_of(formula, 37 if is_sparse else 120), np.random.default_rng(1)
    assert layout.root == nested and (layout.cells is not None) == is_sparse
    roots = [rng.normal(size=(columns.shape[1], 1)) for columns in layout.columns[:-1]]
    covariances = [root @ root.T for root in roots]  # singular wherever a block has two effects
    weights, y = (
        rng.uniform(size=len(layout.levels[0])),
        rng.normal(size=(len(layout.levels[0]), 3)),
    )

    @jax.jit
    def blocked(layout):
        factors = blocks.factorise(layout, blocks.cross_products(layout, weights), covariances)
        loads = blocks.solve(layout, factors, layout.gather(weights[:, None] * y))
        return layout.predict(blocks.scale(covariances, loads)), blocks.selected_inverse(
            layout, factors
        )

    fitted, inverse = blocked(layout)
    x, counts = layout.columns[-1], layout.counts[:-1]
    z = [
        (np.eye(count)[level][:, :, None] * columns[:, None]).reshape(len(x), -1)
        for count, level, columns in zip(counts, layout.levels, layout.columns, strict=False)
    ]
    u = block_diag(
        *(np.kron(np.eye(count), root) for count, root in zip(counts, roots, strict=True))
    )
    c = np.hstack([x, np.hstack(z) @ u])
    p = np.linalg.inv(c.T * weights @ c + np.diag(np.arange(c.shape[1]) >= x.shape[1]))
    hat = c @ p @ c.T
    assert_allclose(fitted, hat * weights @ y, atol=1e-10)
    assert_allclose(inverse.leverage, np.diag(hat), atol=1e-10)
    assert_allclose(inverse.fixed_columns[-1][0], p[: x.shape[1], : x.shape[1]], atol=1e-9)
    rest = np.diag(weights) - weights[:, None] * hat * weights
    for columns, count, found in zip(z, counts, inverse.load_variances, strict=True):
        dense = (columns.T @ rest @ columns).reshape(count, found.shape[1], count, -1)
        assert_allclose(found, np.einsum("kikj->kij", dense), atol=1e-10)


def test_nested_designs_store_nothing_quadratic():
    layout = layout_of("y ~ x + (x | a/b/c)")
    shapes = jax.eval_shape(blocks.cross_products, layout, np.ones(len(layout.levels[0])))
    assert max(block.size for block in shapes.values()) == 4 * layout.counts[0]
