"""The layer that stands for a pretrained backbone."""

from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field

from cnncli.layers.base import Layer
from cnncli.layers.options import expecting

Pooling = Literal["token", "mean", "max", "min", "std", "oddest"]
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)

# Both are put in one order, so that the way they are written does not change the model.
_Blocks = Annotated[
    tuple[Annotated[int, Field(ge=1)], ...],
    Field(min_length=1),
    AfterValidator(lambda blocks: tuple(sorted(set(blocks)))),
]
_Poolings = Annotated[
    tuple[Pooling, ...],
    Field(min_length=1),
    AfterValidator(lambda names: tuple(name for name in POOLINGS if name in names)),
]


class Pretrained(Layer):
    """A backbone from timm, as the first layer. It gives maps to a layer that takes maps, else its embedding."""

    key, main = "pretrained", "name"

    name: str = Field(min_length=1)
    """An everyday name such as resnet or vgg16, or any timm name."""
    weights: str | None = None
    """A local weights file, in place of the download."""
    blocks: Annotated[_Blocks | Literal["auto"], expecting("auto, or a list of block numbers from 1")] | None = None
    """Give pooled features of these blocks, such as [6, 9, 12], and drop all later ones. auto chooses in training."""
    pooling: Annotated[_Poolings | Literal["auto"], expecting(f"auto, or a list of {', '.join(POOLINGS)}")] | None = (
        None
    )
    """How each block's patches become features: a list of token, mean, max, min, std and oddest, or auto."""

    @property
    def is_pooled(self) -> bool:
        return self.blocks is not None or self.pooling is not None

    def settled_as(self, other: "Pretrained") -> Self:
        """A copy in which each `auto` option has the value that `other` gives it."""
        left_open = [key for key in ("blocks", "pooling") if getattr(self, key) == "auto"]
        return self.model_copy(update={key: getattr(other, key) for key in left_open})
