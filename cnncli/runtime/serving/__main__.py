"""A bundle's server: `python -m predictor.serving` does what `cnn serve` does."""

import argparse
import logging
from pathlib import Path

from ..__main__ import add_rule_options
from ..engine import OnnxEngine
from ..errors import CnnError
from ..predictor import Predictor
from ..web.server import LOOPBACK, Server
from .batcher import ServedModel
from .limits import Limits
from .service import run


def main() -> None:
    parser = argparse.ArgumentParser("python -m predictor.serving", description="Answer over HTTP.")
    parser.add_argument("--host", default=LOOPBACK, metavar="NAME", help="any address but loopback needs a token")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="0 takes any free one")
    add_rule_options(parser)
    parser.add_argument("--max-megabytes", type=float, default=Limits.megabytes, metavar="N", help="in a request")
    parser.add_argument("--max-megapixels", type=float, default=Limits.megapixels, metavar="N", help="in an image")
    parser.add_argument("--max-waiting", type=int, default=Limits.waiting, metavar="N", help="images that may wait")
    parser.add_argument("--max-seconds", type=float, default=Limits.seconds, metavar="N", help="to send a request")
    options, bundle = parser.parse_args(), Path(__file__).resolve().parents[2]
    if not 0 <= options.port <= 65535:
        parser.error("--port goes from 0 to 65535")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        limits = Limits(options.max_megabytes, options.max_megapixels, options.max_waiting, options.max_seconds)
        predictor = Predictor(OnnxEngine(bundle / "model.onnx"))
        thresholds = predictor.card.task.parse_thresholds(options.threshold)
        rules = predictor.rules(options.min_confidence, thresholds, options.always_answer)
        run(Server(options.host, options.port), ServedModel(predictor, bundle.name, rules, options.tta), limits)
    except CnnError as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
