"""From probabilities to figures, in NumPy."""
