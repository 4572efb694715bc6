"""A reader for each way in which people lay out images and labels."""
