"""How a traced function gets to run: at once in NumPy, compiled, or from an earlier process."""
