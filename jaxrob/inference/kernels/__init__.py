"""One fit as pure functions of arrays: the objective, its minimum, and K and J."""
