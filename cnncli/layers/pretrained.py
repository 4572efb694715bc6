"""The layer that stands for a pretrained backbone."""

from pydantic import Field

from cnncli.layers.base import Layer


class Pretrained(Layer):
    """A backbone from timm, as the first layer. It gives maps to a layer that takes maps, else its embedding."""

    key, main = "pretrained", "name"

    name: str = Field(min_length=1)
    """An everyday name such as resnet or vgg16, or any timm name."""
    weights: str | None = None
    """A local weights file, in place of the download."""
