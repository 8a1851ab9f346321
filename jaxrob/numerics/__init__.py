"""Solvers, quadrature and small matrices. Knows no statistics."""
