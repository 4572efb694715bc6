"""All that predicting needs, on ONNX Runtime, Pillow and NumPy alone.

A deployment bundle holds a copy of this package, so it imports nothing else from the project.
"""

import os

# Both libraries read these once, on import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
