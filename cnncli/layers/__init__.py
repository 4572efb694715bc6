"""The layers that a stack can name, and how a list of them becomes shapes."""
