"""Reading ONNX files and running them in ONNX Runtime, with failures as diagnostics."""

from collections.abc import Mapping
from pathlib import Path

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath, read_bytes
from propc.speclang.numbers import Array


def read_onnx(path: StrPath) -> onnx.ModelProto:
    """With the weights that it keeps in other files."""
    try:
        model = onnx.load_model_from_string(read_bytes(path))
    except DecodeError as error:
        raise PropcError(f"{path} is not an ONNX file") from error
    if not model.graph.output:
        raise PropcError(f"{path} is not an ONNX file: it holds no graph")
    try:
        onnx.load_external_data_for_model(model, str(Path(path).parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise PropcError(f"cannot read the weights that {path} keeps in another file: {error}") from error
    return model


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
