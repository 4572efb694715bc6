"""The product's web pages, and the routes behind them. The plumbing is in `runtime.web`."""
