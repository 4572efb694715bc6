"""From YAML to a checked `Config`, without importing torch."""
