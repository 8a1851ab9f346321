"""The engine: fits, K and J, profiles, confidence distributions and tests."""
