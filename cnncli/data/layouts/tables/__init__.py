"""Tables and lists: from a file to cells (`grids`), to a `sheet` with a header, to `rows` with images, to `labels`."""
