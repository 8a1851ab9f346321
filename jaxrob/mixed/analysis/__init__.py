"""The kernels' results, into labelled answers."""
