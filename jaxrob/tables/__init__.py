"""Tables and formulas into checked arrays."""
