"""Questions about data and trained models. Each function returns a record and never prints."""
