"""What the tests need under Wine, and marks for those that it cannot run. Import it before torch."""

import ctypes
import os
import sys

import pytest

IS_WINE = sys.platform == "win32" and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")

if IS_WINE:
    import winreg

    os.environ["HF_HUB_DISABLE_SYMLINKS"] = "1"  # Wine says that it has made a link, and makes none
    USER, MACHINE = winreg.HKEY_CURRENT_USER, winreg.HKEY_LOCAL_MACHINE
    for root, key, name, value in (
        # Wine's own C++ runtime damages the heap whenever torch throws an exception. Python brings Microsoft's.
        (USER, r"Software\Wine\DllOverrides", "msvcp140", "native,builtin"),
        (USER, r"Software\Wine\DllOverrides", "vcruntime140_1", "native,builtin"),
        # Or ONNX Runtime complains on stderr that it finds no graphics adapter.
        (USER, r"Software\Wine\Direct3D", "renderer", "no3d"),
        # Jupyter needs the computer's name, which Wine does not set when it starts with Microsoft's C runtime.
        (MACHINE, r"System\CurrentControlSet\Control\ComputerName\ActiveComputerName", "ComputerName", "WINE"),
    ):
        with winreg.CreateKey(root, key) as settings:
            winreg.SetValueEx(settings, name, 0, winreg.REG_SZ, value)

needs_gloo = pytest.mark.skipif(
    IS_WINE, reason="under Wine, even a bare Gloo all_reduce between two processes times out"
)
