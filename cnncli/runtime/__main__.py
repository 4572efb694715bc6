"""A bundle's command. It prints one JSON object for each image, as `cnn predict --format json` does."""

import argparse
import json
import sys
from pathlib import Path

from .engine import OnnxEngine
from .errors import CnnError
from .predictor import Predictor


def add_rule_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--min-confidence", type=float, metavar="P", help="give no label below this")
    parser.add_argument("--threshold", action="append", default=[], metavar="CLASS=P", help="answer CLASS from P up")
    parser.add_argument("--always-answer", action="store_true", default=None, help="label unfamiliar images too")
    parser.add_argument("--tta", action="store_true", help="average over the flips that training used")


def main() -> int:
    parser = argparse.ArgumentParser("python -m predictor", description="Name what images show.")
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument("--top", type=int, metavar="K", help="give the K likeliest classes")
    add_rule_options(parser)
    options, status = parser.parse_intermixed_args(), 0
    try:
        predictor = Predictor(OnnxEngine(Path(__file__).parents[1] / "model.onnx"))
        thresholds = predictor.card.task.parse_thresholds(options.threshold)
        for answer in predictor.stream(
            options.images,
            min_confidence=options.min_confidence,
            thresholds=thresholds,
            always_answer=options.always_answer,
            tta=options.tta,
        ):
            print(json.dumps(answer.to_json(options.top)), flush=True)
            status = 3 if answer.error else status
    except CnnError as error:
        parser.exit(2, f"Error: {error}\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
