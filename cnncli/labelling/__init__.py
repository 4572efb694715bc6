"""Labelling with a model that learns meanwhile: the label file, what to label next, and a session's state."""
