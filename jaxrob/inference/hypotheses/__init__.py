"""Test statistics and their reference distributions. Pure functions."""
