"""Is `cnn explain` faithful? It compares the heat maps with the true masks of the magnetic tile defects.

    python scripts/benchmarks/explain.py RUN TEST_FOLDER TILES

RUN was trained on other tiles than those in TEST_FOLDER's class folders. TILES is the whole set, with each photo beside
its mask (MT_*/Imgs). The class that is explained is the true one, and sound tiles are left out.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from measure import show
from PIL import Image, ImageFilter
from scipy.ndimage import distance_transform_edt

import cnncli

NEAR = 0.03  # of each side: half a patch of the default backbone


def measure(model, photo: Image.Image, label: str, mask: np.ndarray, heat: np.ndarray, seed: int) -> list[float]:
    """Whether the peak is in the mask, and near it; and the fall in log-odds under the marked cover and random ones."""
    heat = np.asarray(Image.fromarray(heat.astype(np.float32)).resize(photo.size, Image.Resampling.BILINEAR))
    distance = distance_transform_edt(~mask, sampling=1 / np.array(mask.shape)).flat[heat.argmax()]
    marked = heat > np.quantile(heat, 0.9)
    moves = np.random.default_rng(seed).integers(0, heat.shape, (3, 2))
    covers = [marked, *(np.roll(marked, move, (0, 1)) for move in moves)]
    blurred = photo.filter(ImageFilter.GaussianBlur((0.05 * photo.width, 0.05 * photo.height)))
    copies = [photo, *(Image.composite(blurred, photo, Image.fromarray(cover)) for cover in covers)]
    shares = [answer.probabilities for answer in model.predict(copies)]
    odds = [np.log((p[label] + 1e-30) / (sum(v for name, v in p.items() if name != label) + 1e-30)) for p in shares]
    fall, random_fall = odds[0] - odds[1], odds[0] - np.mean(odds[2:])
    return [distance == 0 and heat.any(), distance <= NEAR and heat.any(), fall > random_fall, fall, random_fall]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("run", "test", "tiles"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth image")
    arguments = parser.parse_args()
    masks = {photo.read_bytes(): photo.with_suffix(".png") for photo in arguments.tiles.glob("MT_*/Imgs/*.jpg")}
    model, rows, areas, seconds = cnncli.load(arguments.run), defaultdict(list), [], 0.0
    for seed, path in enumerate(sorted(arguments.test.glob("*/*.jpg"))[:: arguments.every]):
        if not (mask := np.asarray(Image.open(masks[path.read_bytes()]).convert("L")) > 127).any():
            continue
        label, started = path.parent.name, time.process_time()
        found = cnncli.explain(path, model=arguments.run, label=label)
        seconds += time.process_time() - started
        areas.append(mask.mean())
        photo = Image.open(path).convert("RGB")
        for method, heat in (("Grad-CAM", found.grid.values), ("explain", found.heat)):
            figures = measure(model, photo, label, mask, heat, seed)
            rows[method, "all"].append(figures)
            if label in found.prediction.top(1):
                rows[method, "answered right"].append(figures)
    show(
        f"A random point is in the mask {np.mean(areas):.0%} of the time. CPU: {seconds / len(areas):.1f} s an image.\n"
    )
    show("Map", "Tiles", "Peak in the mask", "Near it", "Cover beats random", "Fall in log-odds", "At random")
    for (method, tiles), figures in sorted(rows.items()):
        means = np.mean(figures, axis=0)
        show(method, f"{tiles}, {len(figures)}", *(f"{x:.0%}" for x in means[:3]), *(f"{x:.2f}" for x in means[3:]))


if __name__ == "__main__":
    main()
