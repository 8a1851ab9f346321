"""One fit as pure functions of arrays."""
