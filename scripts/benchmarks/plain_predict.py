"""Predicting as a plain PyTorch script would: torchvision transforms, and a DataLoader for many images."""

import sys
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2


class Photos(Dataset):
    def __init__(self, paths: list[Path], size: int) -> None:
        self.paths = paths
        self.transform = v2.Compose([v2.Resize((size, size)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, str]:
        return self.transform(Image.open(self.paths[index]).convert("RGB")), str(self.paths[index])


def main(model_file: str, size: str, source: str) -> None:
    model = torch.jit.load(model_file).eval()
    paths = sorted(Path(source).rglob("*.jpg")) or [Path(source)]
    with torch.inference_mode():
        for images, names in DataLoader(Photos(paths, int(size)), 32, num_workers=2 if len(paths) > 1 else 0):
            for name, probabilities in zip(names, model(images).softmax(1), strict=True):
                print(name, int(probabilities.argmax()), float(probabilities.max()))


if __name__ == "__main__":
    main(*sys.argv[1:])
