"""`cnn serve` at twice its capacity, with bad and oversized bodies mixed in. Every reply is checked."""

import argparse
import io
import json
import random
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from pathlib import Path
from statistics import median

from measure import CNN, describe_machine, large_photo, show
from PIL import Image
from serve_load import call, running, some_photos, wrk

import cnncli

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="a folder of JPEGs")
parser.add_argument("run", type=Path, help="a finished run, slow enough that Python can send twice its capacity")
parser.add_argument("--seconds", type=int, default=300)
arguments = parser.parse_args()


def encoded(image: Image.Image, form: str) -> bytes:
    image.save(file := io.BytesIO(), form)
    return file.getvalue()


paths = some_photos(arguments.photos, 100)
photos, large = [path.read_bytes() for path in paths], encoded(large_photo(paths, 0), "JPEG")
expected = dict(zip([*photos, large], cnncli.load(arguments.run).predict([*photos, large]), strict=True))
BAD = {
    "truncated": (photos[0][: len(photos[0]) // 2], 422),
    "not an image": (random.Random(0).randbytes(50_000), 422),
    "empty": (b"", 400),
    "100 megapixels": (encoded(Image.new("1", (10_000, 10_000)), "PNG"), 422),
    "40 MB": (bytes(40_000_000), 413),
}
# These come on top of twice the capacity in photos, as so many for each thousand of those.
EXTRAS = {"form": 30, "12 megapixels": 5, "stalled": 3, "40 MB": 3} | dict.fromkeys(list(BAD)[:4], 25)


def is_answer_to(photo: bytes, answer: dict) -> bool:
    own = expected[photo]
    is_close = all(abs(answer["probabilities"][name] - share) < 1e-4 for name, share in own.probabilities.items())
    return is_close and (answer["label"], answer["unfamiliar"]) == (own.label, own.unfamiliar)


def stall(port: int) -> tuple[int, bytes]:
    with socket.create_connection(("127.0.0.1", port), timeout=120) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000\r\n\r\npart")
        (response := HTTPResponse(connection)).begin()
        return response.status, response.read()


def outcome(port: int, kind: str, photo: bytes) -> str:
    body, wanted = BAD.get(kind, (photo, 408 if kind == "stalled" else 200))
    part = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%s\r\n'
    try:
        if kind == "form":
            form = part % BAD["truncated"][0] + part % photo + b"--cut--\r\n"
            status, content = call(port, "POST", "/predict", form, "multipart/form-data; boundary=cut")
        else:
            status, content = stall(port) if kind == "stalled" else call(port, "POST", "/predict", body)
        answer = json.loads(content)
        if status != 200:
            is_right = status in (wanted, 503) and answer["error"]
        elif kind == "form":
            is_right = len(answer) == 2 and answer[0]["error"] and is_answer_to(photo, answer[1])
        else:
            is_right = wanted == 200 and is_answer_to(photo, answer)
    except Exception as error:
        return f"WRONG: {error!r}"
    return str(status) if is_right else f"WRONG: {status}"


describe_machine()
with running(*CNN, "serve", "--model", arguments.run, "--device", "cpu") as server, ThreadPoolExecutor(600) as pool:
    capacity = wrk(server.port, photos, "image/jpeg", 32, 5).per_second
    weights = {"photo": 1000} | EXTRAS
    rate, chance = 2 * capacity * sum(weights.values()) / 1000, random.Random(0)
    sent, memory, started = [], [], time.perf_counter()
    for number, kind in enumerate(
        chance.choices(list(weights), list(weights.values()), k=int(rate * arguments.seconds))
    ):
        time.sleep(max(0, started + number / rate - time.perf_counter()))  # on schedule, whatever the server does
        photo = large if kind == "12 megapixels" else chance.choice(photos)
        sent.append((kind, pool.submit(outcome, server.port, kind, photo)))
        if time.perf_counter() > started + len(memory) / 2:
            memory.append(server.process.memory_info().rss / 1e6)
    seconds = time.perf_counter() - started
    outcomes = Counter((kind, future.result()) for kind, future in sent)

show(f"Capacity {capacity:.1f} a second; sent {len(sent):,} requests, {len(sent) / seconds:.1f} a second.\n")
show("Request", "Outcome", "Count")
for (kind, result), count in sorted(outcomes.items()):
    show(kind, result, f"{count:,}")
fifths = [memory[len(memory) * part // 5 : len(memory) * (part + 1) // 5] for part in range(5)]
show(
    f"\nMedian memory in each fifth, MB: {', '.join(f'{median(part):.0f}' for part in fifths)}; peak {max(memory):.0f}"
)
sys.exit(any(result.startswith("WRONG") for _, result in outcomes))
