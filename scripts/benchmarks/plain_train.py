"""The classic workload as a plain PyTorch script: ImageFolder, v2 transforms and two workers."""

import json
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2


def main(train_folder: str, test_folder: str, epochs: str, device: str = "cpu") -> None:
    resize, to_float = v2.Resize((64, 64)), [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    augment = [v2.RandomHorizontalFlip(), v2.RandomAffine(10, scale=(0.9, 1.1), shear=5)]
    options = {"batch_size": 32, "num_workers": 2, "persistent_workers": True}
    train = DataLoader(ImageFolder(train_folder, v2.Compose([resize, *augment, *to_float])), shuffle=True, **options)
    test = DataLoader(ImageFolder(test_folder, v2.Compose([resize, *to_float])), **options)
    blocks = [m for i, o in ((3, 32), (32, 64), (64, 128)) for m in (nn.Conv2d(i, o, 3), nn.ReLU(), nn.MaxPool2d(2))]
    head = [nn.Flatten(), nn.Linear(4608, 128), nn.ReLU(), nn.Linear(128, len(train.dataset.classes))]
    model = nn.Sequential(*blocks, *head).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    seconds = []
    for _ in range(int(epochs)):
        started = time.perf_counter()
        for images, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
        with torch.no_grad():
            right = sum(int((model(images.to(device)).argmax(1).cpu() == labels).sum()) for images, labels in test)
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"seconds": seconds, "accuracy": right / len(test.dataset)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
