"""A formula and a table, into the arrays that the kernels take."""
