"""Reading ONNX files and running them in ONNX Runtime, with failures as diagnostics."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath, format_suffix, read_bytes
from propc.speclang.numbers import Array


def read_onnx(path: StrPath) -> onnx.ModelProto:
    """With the weights that it keeps in other files."""
    model = _parsed(path)
    try:
        onnx.load_external_data_for_model(model, str(Path(path).parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise PropcError(f"cannot read the weights that {path} keeps in another file: {error}") from error
    return model


def with_weight_files(paths: Iterable[StrPath]) -> list[StrPath]:
    """`paths`, and the files in which the ONNX models among them keep weights."""
    files = list(paths)
    for path in [path for path in files if format_suffix(path) == ".onnx"]:
        with suppress(PropcError):
            entries = (entry for tensor in _parsed(path).graph.initializer for entry in tensor.external_data)
            files += {Path(path).parent / entry.value for entry in entries if entry.key == "location"}
    return files


def _parsed(path: StrPath) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(read_bytes(path))
    except DecodeError as error:
        raise PropcError(f"{path} is not an ONNX file") from error
    if not model.graph.output:
        raise PropcError(f"{path} is not an ONNX file: it holds no graph")
    return model


def opset_of(model: onnx.ModelProto, default: int) -> int:
    """That of the standard operators."""
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=default)


class Session:
    """One graph in ONNX Runtime, on one CPU thread and as written: no operators are fused or folded."""

    def __init__(self, model: onnx.ModelProto, origin: str) -> None:
        self.origin = origin
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise PropcError(f"ONNX Runtime cannot load {origin}: {error}") from error

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        try:
            return list(self._session.run(None, feeds))
        except Exception as error:
            raise PropcError(f"ONNX Runtime cannot run {self.origin}: {error}") from error
