"""A user's tables, functions and choices, into the arrays that the kernels take."""
