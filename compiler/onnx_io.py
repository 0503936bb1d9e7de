"""Reading ONNX files and running them in ONNX Runtime, with failures as diagnostics."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
import onnxruntime
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import load_external_data_for_tensor

from propc.compiler.carrying import may_have_weight_files
from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath, protect, read_bytes
from propc.speclang.numbers import Array


def read_onnx(path: StrPath) -> onnx.ModelProto:
    """With the weights that it keeps in other files."""
    content = read_bytes(path)
    model = parse_onnx(content, path)
    if not model.graph.output:
        raise PropcError(f"{path} is not an ONNX file: it holds no graph")
    if may_have_weight_files(content):
        _load_weights(model, path)
    return model


def parse_onnx(content: bytes, origin: StrPath) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise PropcError(f"{origin} is not an ONNX file") from error


def weight_files(part: Message, folder: Path) -> list[Path]:
    """The files in `folder` that hold the external tensors of a model, or of a part of one."""
    entries = (entry for tensor in _external_tensors(part) for entry in tensor.external_data)
    # A name that is not UTF-8 comes as bytes.
    return [folder / os.fsdecode(entry.value) for entry in entries if entry.key == "location"]


def _external_tensors(part: Message) -> Iterator[onnx.TensorProto]:
    """Follows every field, since ONNX's own walk misses sparse tensors and the default attributes of functions."""
    if isinstance(part, onnx.TensorProto):
        if part.data_location == onnx.TensorProto.EXTERNAL:
            yield part
        return
    for field, value in part.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(child)


def _load_weights(model: onnx.ModelProto, path: StrPath) -> None:
    folder = Path(path).parent
    for tensor in _external_tensors(model):
        for file in weight_files(tensor, folder):
            protect(file)
        try:
            load_external_data_for_tensor(tensor, str(folder))
        except (OSError, TypeError, ValueError, onnx.checker.ValidationError) as error:
            raise PropcError(f"cannot read the weights that {path} keeps in another file: {error}") from error
        # Older releases of ONNX leave the tensor marked as external.
        tensor.data_location = onnx.TensorProto.DEFAULT
        tensor.ClearField("external_data")


def opset_of(model: onnx.ModelProto, default: int) -> int:
    """That of the standard operators."""
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=default)


class Session:
    """One graph in ONNX Runtime, on one CPU thread and as written: no operators are fused or folded."""

    def __init__(self, model: onnx.ModelProto, origin: str) -> None:
        self.origin = origin
        content = model.SerializeToString()
        if may_have_weight_files(content) and weight_files(model, Path()):
            hint = "give the path of the ONNX file, or load it with its external data"
            raise PropcError(f"{origin} keeps weights in another file, which has not been read", hint=hint)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(
                content, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise PropcError(f"ONNX Runtime cannot load {origin}: {error}") from error

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        try:
            return list(self._session.run(None, feeds))
        except Exception as error:
            raise PropcError(f"ONNX Runtime cannot run {self.origin}: {error}") from error
