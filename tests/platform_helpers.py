"""Marks for the tests that some system cannot run."""

import ctypes
import sys

import pytest

IS_WINE = sys.platform == "win32" and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")

needs_gloo = pytest.mark.skipif(
    IS_WINE, reason="under Wine, even a bare Gloo all_reduce between two processes times out"
)
