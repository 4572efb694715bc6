"""A run's weights in LitServe, in the way of its guide: torch, torchvision transforms, and base64 images in JSON."""

import argparse
import base64
import io
import os
import sys
from pathlib import Path

import litserve
import torch
from PIL import Image
from torchvision.transforms import v2

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # LitServe may have an environment of its own


class Classifier(litserve.LitAPI):
    def __init__(self, run: Path, threads: int, batch: int) -> None:
        super().__init__(max_batch_size=batch, batch_timeout=0.01 if batch > 1 else 0)
        self.run, self.threads = run, threads

    def setup(self, device: str) -> None:
        import cnncli

        torch.set_num_threads(self.threads)
        model = cnncli.load(self.run)
        self.module, self.classes = model.module().eval(), model.classes
        size = model.card.preprocessing.shape[:2]
        self.transform = v2.Compose([v2.Resize(size), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])

    def decode_request(self, request: dict) -> torch.Tensor:
        return self.transform(Image.open(io.BytesIO(base64.b64decode(request["image"]))).convert("RGB"))

    def predict(self, images: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode():
            return self.module(images).softmax(1) if images.ndim == 4 else self.module(images[None]).softmax(1)[0]

    def encode_response(self, probabilities: torch.Tensor) -> dict:
        by_name = dict(zip(self.classes, probabilities.tolist(), strict=True))
        return {"label": max(by_name, key=by_name.get), "probabilities": by_name}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("workers", type=int)
    parser.add_argument("batch", type=int)
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    api = Classifier(arguments.run, max(1, os.cpu_count() // arguments.workers), arguments.batch)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=arguments.workers, fast_queue=True)
    server.run("127.0.0.1", arguments.port, log_level="warning", generate_client_file=False)
