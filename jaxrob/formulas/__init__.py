"""From the text of a formula to model matrices, and to the same matrices for new rows."""
