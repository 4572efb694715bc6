"""A config's `data` section."""

from cnncli.config.data.pixels import PixelOptions
from cnncli.config.data.reading import ReadingOptions
from cnncli.config.data.splits import SplitOptions


class Data(SplitOptions, PixelOptions, ReadingOptions):
    """Where the images are, how they become pixels, and which are held out."""
