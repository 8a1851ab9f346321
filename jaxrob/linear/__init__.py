"""What any fit with a formula has: its fixed design, contrasts, means and predictions."""
