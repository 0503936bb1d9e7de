"""Passes, back ends and the import of ONNX networks."""
