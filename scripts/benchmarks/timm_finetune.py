"""A peer for suite.py: a whole timm model, fine-tuned until its seconds are up. Prints its answers as JSON."""

import time

STARTED = time.perf_counter()  # imports count, as they do for cnn

import json  # noqa: E402
import math  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402

SIDE, BATCH, LR, WARMUP = 224, 32, 1e-3, 0.1


def decoded(paths: list[Path]) -> torch.Tensor:
    images = [Image.open(path).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC) for path in paths]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def main(name: str, seconds: str, precision: str, train: str, *folders: str) -> None:
    torch.manual_seed(0)
    paths = sorted(Path(train).glob("*/*"))
    classes = sorted({path.parent.name for path in paths})
    pixels, labels = decoded(paths), torch.tensor([classes.index(path.parent.name) for path in paths])
    model = timm.create_model(name, pretrained=True, num_classes=len(classes)).to(memory_format=torch.channels_last)
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)

    def logits(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            return model((batch / 255 - mean) / std).float()

    begun, steps = time.perf_counter(), 0
    while (done := (time.perf_counter() - begun) / (STARTED + float(seconds) - begun)) < 1 and done >= 0:
        if (place := steps % (len(paths) // BATCH)) == 0:
            order = torch.randperm(len(paths))
        rows = order[place * BATCH : (place + 1) * BATCH]
        batch = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, pixels[rows].flip(3), pixels[rows])
        optimizer.param_groups[0]["lr"] = LR * min(done / WARMUP, (1 + math.cos(math.pi * done)) / 2)
        torch.nn.functional.cross_entropy(
            logits(batch.contiguous(memory_format=torch.channels_last)), labels[rows]
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    spent, asked = (
        time.perf_counter() - STARTED,
        [path for folder in folders for path in sorted(Path(folder).glob("*/*"))],
    )
    model.eval()
    with torch.no_grad():
        answers = torch.cat([logits(batch) for batch in decoded(asked).split(BATCH)]).argmax(1).tolist()
    labelled = {str(path): classes[answer] for path, answer in zip(asked, answers, strict=True)}
    print(json.dumps({"seconds": spent, "epochs": steps * BATCH / len(paths), "labels": labelled}))


if __name__ == "__main__":
    main(*sys.argv[1:])
