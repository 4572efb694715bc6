"""The training images that a model finds most like a given one."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from cnncli.data.images import load_images
from cnncli.nn.device import as_images, choose_device
from cnncli.nn.features import Extractor
from cnncli.reports.contact_sheets import Strip, contact_sheet, thumbnail
from cnncli.runs.model import ModelSource, find_model
from cnncli.runs.split_file import read_split
from cnncli.runtime.errors import UserError
from cnncli.runtime.pixels import Source, load
from cnncli.support.progress import log
from cnncli.support.text import counted


@dataclass(frozen=True)
class Neighbour:
    path: str
    label: str
    similarity: float  # the cosine between the two images' inputs to the output layer


@dataclass(frozen=True)
class Neighbours:
    nearest: list[Neighbour]
    picture: Image.Image


def similar(image: Source, *, model: ModelSource = None, top: int = 8, device: str = "auto") -> Neighbours:
    """The training images nearest to one. The first call for a run computes their features, which are then cached.

    Args:
        image: A path, a file's bytes, a Pillow image or an array.
        model: A run, a model file or a loaded model; by default the newest finished run.
        top: How many.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    found = find_model(model)
    lines = [line for line in read_split(found.run) if line.split == "train"] if found.run else []
    if not lines:
        raise UserError(f"{found.file} has no run's split.csv beside it, so its training images are not known.")
    network, card = found.network, found.card
    query = network.embed(as_images(load(image, card.preprocessing).pixels[None], network.device)).numpy(force=True)[0]
    images = load_images([line.path for line in lines], card.preprocessing)
    rows = np.flatnonzero(images.facts["hash"] == np.array([line.hash for line in lines], "S32"))
    if not len(rows):
        raise UserError(f"The training images are gone or changed, such as {lines[0].path}.")
    if len(rows) < len(lines):
        log.warning(f"Passing over {counted(len(lines) - len(rows), 'training image')}, gone or changed since.")
    features = Extractor(network.embedder, network.layers[-1].in_shape, images, choose_device(device)).features(rows)
    lengths = np.sqrt(np.einsum("ij,ij->i", features, features)) * np.linalg.norm(query)
    cosines = features @ query / lengths.clip(1e-12)
    nearest = [
        Neighbour(lines[rows[n]].path, ";".join(lines[rows[n]].sample(card.multi_label).labels), float(cosines[n]))
        for n in np.argsort(-cosines, kind="stable")[:top]
    ]
    levels = card.preprocessing.levels
    tiles = [thumbnail(neighbour.path, 240, levels) for neighbour in nearest]
    captions = [f"{neighbour.label}, {neighbour.similarity:.2f}" for neighbour in nearest]
    strips = [
        Strip("The image", [thumbnail(image, 240, levels)], side=240),
        Strip("Nearest training images", tiles, captions, 240),
    ]
    return Neighbours(nearest, contact_sheet(strips, width=1000))
