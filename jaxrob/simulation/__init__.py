"""Runs a pure function over many keys or data sets."""
