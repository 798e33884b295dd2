"""Tests of the conjugate gradient solver."""

from functools import partial

import numpy as np
import pytest

from panoweave.numerics.least_squares import solve_conjugate_gradient


@pytest.fixture
def system():
    """A positive definite matrix, and a solution with two columns."""
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(30, 12))
    return factor.T @ factor, rng.normal(size=(12, 2))


@pytest.mark.parametrize("scale", [1, 2 - 3j, 0])
def test_conjugate_gradient_recovers_solution(system, scale):
    matrix, expected = system[0], scale * system[1]
    solution = solve_conjugate_gradient(partial(np.matmul, matrix), matrix @ expected, relative_tolerance=1e-20)
    assert solution == pytest.approx(expected, abs=1e-8)


def test_one_iteration_suffices_only_with_exact_preconditioner(system):
    matrix, expected = system
    solve = partial(solve_conjugate_gradient, partial(np.matmul, matrix), matrix @ expected, max_iterations=1)
    assert solve(apply_preconditioner=partial(np.linalg.solve, matrix)) == pytest.approx(expected)
    assert np.abs(solve() - expected).max() > 0.1
