"""The objective with an interest held fixed, and the pivots that come from it. Pure functions."""
