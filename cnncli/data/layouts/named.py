"""Data sets that are known by name. Each is written out once as class folders, and is then like any other."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from cnncli.data.cache import cache_folder, unpacked
from cnncli.runtime.errors import UserError

_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}


def named_folder(name: str) -> Path:
    """The folder of the data set with this `name`, which is written the first time."""

    def write(folder: Path) -> None:
        for number, (place, image) in enumerate(_digits() if name == "digits" else _downloaded(name)):
            (folder / place).mkdir(parents=True, exist_ok=True)
            image.save(folder / place / f"{number:05}.png", compress_level=1)

    return unpacked(name, name, write)


def _digits() -> Iterator[tuple[str, Image.Image]]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for pixels, digit in zip(digits.images, digits.target, strict=True):
        yield str(digit), Image.fromarray((pixels * 255 / 16).round().astype("uint8"))


def _downloaded(name: str) -> Iterator[tuple[str, Image.Image]]:
    from torchvision import datasets

    downloads = cache_folder() / "downloads"
    for split in ("train", "test"):
        try:
            images = getattr(datasets, _TORCHVISION[name])(downloads, train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"Cannot download {name}: {str(error).splitlines()[0]}\nConnect to the network, put "
                f"torchvision's files in {downloads}, or set data.path to a folder of images."
            ) from error
        for image, label in images:
            # MNIST calls a class "3 - three", and Fashion-MNIST has "T-shirt/top".
            yield f"{split}/{images.classes[label].partition(' - ')[0].replace('/', ' or ')}", image
