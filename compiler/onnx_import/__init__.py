"""Lowers an ONNX graph to `Net`.

The checker bounds float32's error from the nodes, so no lowering rounds less often than a runtime, or smaller values.
"""

from propc.compiler.onnx_import.walk import import_net

__all__ = ["import_net"]
