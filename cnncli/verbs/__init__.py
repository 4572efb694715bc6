"""One module for each thing that the product does. Verbs return records and never print."""
