"""From a folder or a label table to split, decoded, cached images."""
