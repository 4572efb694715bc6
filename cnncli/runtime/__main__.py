"""A bundle's command: `python -m predictor IMAGE...` prints one JSON object for each image."""

import json
import sys
from pathlib import Path

from .engine import OnnxEngine
from .predictor import Predictor


def main(paths: list[str]) -> int:
    status = 0
    for prediction in Predictor(OnnxEngine(Path(__file__).parents[1] / "model.onnx")).stream(paths):
        print(json.dumps(prediction.to_json()))
        status = 3 if prediction.error else status
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
