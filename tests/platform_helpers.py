"""What the tests need under Wine, and marks for those that it cannot run. Import it before torch."""

import ctypes
import sys

import pytest

IS_WINE = sys.platform == "win32" and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")

if IS_WINE:
    import winreg

    # Wine's own C++ runtime damages the heap whenever torch throws an exception, so take the one that Python brings.
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, r"Software\Wine\DllOverrides") as key:
        for library in ("msvcp140", "vcruntime140_1"):
            winreg.SetValueEx(key, library, 0, winreg.REG_SZ, "native,builtin")

needs_gloo = pytest.mark.skipif(
    IS_WINE, reason="under Wine, even a bare Gloo all_reduce between two processes times out"
)
