"""A mark at the end of a file, which tells that cnn wrote it, as what, and that it has not changed since."""

import zlib

ONNX_KEY, ONNX_KIND = "crc32", "model"
CSV_KIND = "csv"


def _as_onnx_metadata(text: bytes) -> bytes:
    """A protobuf message may be continued by appending fields. This one is an entry of ModelProto.metadata_props."""
    entry = b"\x0a%c%s\x12%c%s" % (len(ONNX_KEY), ONNX_KEY.encode(), len(text), text)
    return b"\x72%c%s" % (len(entry), entry)


def seal(content: bytes | memoryview, kind: str, suffix: str) -> bytes:
    """The bytes to append to a file with this `suffix`, in a form that the programs which read it pass over."""
    text = f"cnn {kind} {zlib.crc32(content):08x}".encode()
    if suffix.lower() == ".onnx":
        return _as_onnx_metadata(text)
    if kind == CSV_KIND:  # it has no comments, so the seal is its last cell
        return text + b"\n"
    return (b"<!-- %s -->\n" if suffix.lower() in (".html", ".htm", ".svg") else b"# %s\n") % text


def is_sealed(content: bytes, kind: str, suffix: str) -> bool:
    length = len(seal(b"", kind, suffix))
    return content[-length:] == seal(memoryview(content)[:-length], kind, suffix)
