"""Finding related images from their pixels: copies, other exposures, frames, and cropped, turned or mirrored ones.

`search` proposes each image's nearest neighbours, `alignment` measures how well a pair's fine detail agrees, and
`linking` keeps the pairs that agree far better than strangers in the same data do.
"""
