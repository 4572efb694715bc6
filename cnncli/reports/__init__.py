"""Charts, contact sheets and pages, drawn from plain records."""
