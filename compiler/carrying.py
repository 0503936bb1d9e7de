"""Models as files that need no disk. Most need no parsing for that, so this is quick to import."""

from propc.speclang.files import CarriedFile, StrPath, read_bytes

_EXTERNAL_KEY = b"location"  # Every tensor that is kept in another file has an entry of this name.


def carried_model(path: StrPath) -> CarriedFile:
    if _EXTERNAL_KEY in (content := read_bytes(path)):
        from propc.compiler.onnx_io import read_onnx

        content = read_onnx(path).SerializeToString()
    return CarriedFile(str(path), content)
