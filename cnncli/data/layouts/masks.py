"""Telling segmentation masks from the photos that they lie beside."""

import os
import re
from collections import Counter, defaultdict

from PIL import Image

from cnncli.data.tree import Folder
from cnncli.runtime.errors import UnreadableImage
from cnncli.runtime.formats import open_image, read_file

_MASK_WORDS = r"masks?|seg|segmentations?|segmentation_?class|trimaps?|gt|ground[_ -]?truth|labels?|annotations?"
_MASK_FOLDER = re.compile(rf"(.*[_ -])?({_MASK_WORDS})", re.I)
_MASK_AFFIX = re.compile(rf"[_ .-]({_MASK_WORDS})([_ -]?\d+)?$|^masks?[_ -]", re.I)
_PHOTO_PREFIX = re.compile(r"^(image|img)[_ -]", re.I)
_PHOTO_FOLDER = re.compile(r"(jpe?g)?(images?|imgs?)", re.I)
_LOOKED_AT = 8


def find_masks(tree: Folder) -> set[str]:
    """The images in `tree` that are named after another, and are flat where that other is a photo.

    A name is not enough, since `mask/` can be a class of faces, and 1.png a copy of 1.jpg.
    """
    if not any(_may_hold_masks(folder) for folder, _ in tree.walk()):
        return set()
    suspects: dict[str, list[tuple[str, str]]] = defaultdict(list)  # for each way of naming masks: (mask, photo's stem)
    photos: dict[str, str] = {}
    masks = set()
    for folder, parents in tree.walk():
        if any(_PHOTO_FOLDER.fullmatch(child.name) for child in folder.children):  # beside images/, masks/ is no class
            masks |= {
                path for c in folder.children if re.fullmatch(_MASK_WORDS, c.name, re.I) for path in c.all_images()
            }
        mask_folder = next((name for name in parents if _MASK_FOLDER.fullmatch(name)), None)
        names = [os.path.splitext(os.path.basename(path)) for path in folder.images]
        twins = Counter(stem for stem, _ in names)
        for path, (stem, suffix) in zip(folder.images, names, strict=True):
            if mask_folder or _MASK_AFFIX.search(stem):
                suspects[mask_folder or "affix"].append((path, _MASK_AFFIX.sub("", stem)))
            elif twins[stem] > 1 and suffix.lower() not in (".jpg", ".jpeg"):
                suspects[suffix.lower()].append((path, stem))
            else:
                photos[stem] = photos[_PHOTO_PREFIX.sub("", stem)] = path
    for way, found in suspects.items():
        pairs = [(mask, photos[stem]) for mask, stem in found if stem in photos]
        if len(pairs) > len(found) / 2:
            some = pairs[:: 1 + len(pairs) // _LOOKED_AT]
            if sum(_is_flat(mask) and (way == "affix" or not _is_flat(photo)) for mask, photo in some) > len(some) / 2:
                masks |= {mask for mask, _ in found}
    return masks


def _may_hold_masks(folder: Folder) -> bool:
    """A quick look at some names, so that most data is spared the full one."""
    some = {*folder.images[:30], *folder.images[:: 1 + len(folder.images) // 30]}
    stems = [os.path.splitext(os.path.basename(path))[0] for path in some]
    return bool(
        _MASK_FOLDER.fullmatch(folder.name) or len(set(stems)) < len(stems) or any(map(_MASK_AFFIX.search, stems))
    )


def _is_flat(path: str) -> bool:
    """Whether a few colours cover nearly all of a picture."""
    try:
        small = open_image(read_file(path)).resize((64, 64), Image.Resampling.NEAREST).convert("RGB")
    except (UnreadableImage, OSError, ValueError, SyntaxError):
        return False
    counts = sorted(count for count, _ in small.getcolors(64 * 64) or [])
    return sum(counts[-4:]) > 0.85 * 64 * 64
