"""Every layer that a stack can name. Torch is imported only when modules are asked for."""

from cnncli.layers.kinds.basic import Activation, BatchNorm, Dense, Dropout, LayerNorm, Output, Weighted
from cnncli.layers.kinds.containers import Branches, Repeat, Residual
from cnncli.layers.kinds.convolutions import Conv, Convolution, Depthwise, Whiten
from cnncli.layers.kinds.pooling import Flatten, GlobalPool, Pool, SqueezeExcite
from cnncli.layers.kinds.user_module import UserModule
from cnncli.layers.pretrained import Pretrained

__all__ = [
    "Activation",
    "BatchNorm",
    "Branches",
    "Conv",
    "Convolution",
    "Dense",
    "Depthwise",
    "Dropout",
    "Flatten",
    "GlobalPool",
    "LayerNorm",
    "Output",
    "Pool",
    "Pretrained",
    "Repeat",
    "Residual",
    "SqueezeExcite",
    "UserModule",
    "Weighted",
    "Whiten",
]
