"""The functions that make configs, runs and model files. Each returns a record and never prints."""
