"""The images most like a given one: among a model's training images, or in any folder."""

import os
from dataclasses import dataclass

import numpy as np
from PIL import Image

from cnncli.config.data import Data
from cnncli.data.images import Images, load_images
from cnncli.data.manifest import Sample
from cnncli.data.tree import find_images
from cnncli.labelling.features import Describer
from cnncli.labelling.pool import look_of
from cnncli.labelling.space import unit_length
from cnncli.reports.contact_sheets import Strip, contact_sheet, encoded, thumbnail
from cnncli.runs.model import Model, ModelSource, find_model
from cnncli.runs.split_file import read_split
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.pixels import Preprocessing, Source, load
from cnncli.support.outputs import protect
from cnncli.support.progress import log
from cnncli.support.text import counted

_SIDE = 240


@dataclass(frozen=True)
class Neighbour:
    path: str
    label: str | None  # None for an image from a folder
    similarity: float  # the cosine between the two images' embeddings


@dataclass(frozen=True)
class Neighbours:
    nearest: list[Neighbour]
    picture: Image.Image

    def __repr__(self) -> str:
        return f"Neighbours({listed((os.path.basename(each.path) for each in self.nearest), 3)})"

    def _repr_png_(self) -> bytes:
        return encoded(self.picture)


def similar(
    image: Source,
    *,
    model: ModelSource = None,
    folder: str | os.PathLike[str] | None = None,
    top: int = 8,
    device: str = "auto",
) -> Neighbours:
    """The images nearest to one. The first call computes their features, which are then cached.

    Args:
        image: A path, a file's bytes, a Pillow image or an array.
        model: A run, a model file or a loaded model. By default the newest finished run, or with `folder` the
            pretrained backbone, so that no trained model is needed.
        folder: Where to search. By default the model's training images are searched.
        top: How many.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    if folder is None:
        opened = find_model(model)
        images, rows, labels = _training_images(opened)
        paths, look, cosines = images.paths, images.preprocessing, _by_model(image, opened, images, rows, device)
    else:
        if not os.path.isdir(folder):
            raise UserError(f"{folder} is not a folder.")
        paths, labels = list(find_images([os.fspath(folder)])), None
        if model is None:
            look = look_of([Sample(path) for path in paths], Data())
            cosines = _by_backbone(image, paths, look, device)
        else:
            opened = find_model(model)
            look, images = opened.card.preprocessing, load_images(paths, opened.card.preprocessing)
            cosines = _by_model(image, opened, images, np.delete(np.arange(len(paths)), list(images.errors)), device)
    protect(paths)
    if np.isnan(cosines).all():
        raise UserError(f"None of the images to search can be read, such as {paths[0]}.")
    if passed := int(np.isnan(cosines).sum()):
        what = (
            counted(passed, "unreadable image")
            if folder
            else f"{counted(passed, 'training image')}, gone or changed since"
        )
        log.warning(f"Passing over {what}.")
    best = np.argsort(-cosines, kind="stable")[: min(top, len(paths) - passed)]
    nearest = [Neighbour(paths[row], labels[row] if labels else None, float(cosines[row])) for row in best]
    captions = [f"{each.label or os.path.basename(each.path)}, {each.similarity:.2f}" for each in nearest]
    tiles = [thumbnail(each.path, _SIDE, look) for each in nearest]
    strips = [
        Strip("The image", [thumbnail(image, _SIDE, look)], side=_SIDE),
        Strip("Nearest images" if folder else "Nearest training images", tiles, captions, _SIDE),
    ]
    return Neighbours(nearest, contact_sheet(strips, width=1000))


def _training_images(model: Model) -> tuple[Images, np.ndarray, list[str] | None]:
    """The images, the rows of those that are unchanged, and the labels."""
    lines = [line for line in read_split(model.run) if line.split == "train"] if model.run else []
    if not lines:
        raise UserError(f"{model.file} has no run's split.csv beside it, so its training images are not known.")
    images = load_images([line.path for line in lines], model.card.preprocessing)
    rows = np.flatnonzero(images.facts["hash"] == np.array([line.hash for line in lines], "S32"))
    if not len(rows):
        raise UserError(f"The training images are gone or changed, such as {lines[0].path}.")
    return images, rows, [";".join(line.sample(model.card.multi_label).labels) for line in lines]


def _by_model(image: Source, model: Model, images: Images, rows: np.ndarray, device: str) -> np.ndarray:
    """The cosine with each of `images`, in the model's own embedding. NaN outside `rows`."""
    import torch

    from cnncli.nn.device import choose_device
    from cnncli.nn.features import Extractor

    network, cosines = model.network, np.full(len(images.paths), np.nan)
    load(image, images.preprocessing)  # which says why, if it cannot be read
    # A pooled backbone's wide vector is mostly texture, so only the part that says what an image shows is compared.
    is_pooled = network.has_backbone and bool(network.backbone.pools)
    part, shape = (
        (network.encoder, network.encoded_shape) if is_pooled else (network.embedder, network.layers[-1].in_shape)
    )
    extractor = Extractor(part, shape, images, choose_device(device))

    def embedded(features: np.ndarray) -> np.ndarray:
        if is_pooled:
            features = network.backbone.summary(torch.tensor(features, device=network.device)).numpy(force=True)
        return unit_length(features)

    if len(rows):
        own = extractor.on(load_images([image], images.preprocessing)).features(np.arange(1))
        cosines[rows] = embedded(extractor.features(rows)) @ embedded(own)[0]
    return cosines


def _by_backbone(image: Source, paths: list[str], look: Preprocessing, device: str) -> np.ndarray:
    """The cosine with each of `paths`, in what the backbone takes the images to show. NaN for unreadable ones."""
    load(image, look)  # which says why, if it cannot be read
    describer, cosines = Describer(look, device), np.full(len(paths), np.nan)
    (own,) = describer.chunks([image])
    for chunk in describer.chunks(paths):
        cosines[chunk.rows] = unit_length(chunk.views[0]) @ unit_length(own.views[0][0])
    return cosines
