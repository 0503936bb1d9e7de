"""Builds ONNX graphs from operators that mean the same in every opset."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from propc.speclang.numbers import Array, Ints


class Graph:
    """A linear map with up to `dense_limit` entries is one matrix. A larger, sparse one is gathered."""

    def __init__(self, dense_limit: int, prefix: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._dense_limit, self._prefix = dense_limit, prefix

    def add(self, operator: str, *operands: str | Array, **attributes: Any) -> str:
        names = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        output = f"{self._prefix}{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    def _constant(self, array: Array) -> str:
        self.constants.append(numpy_helper.from_array(array, f"{self._prefix}constant_{len(self.constants)}"))
        return self.constants[-1].name

    def linear(
        self,
        source: str,
        shape: tuple[int, int],
        rows: Ints,
        columns: Ints,
        entries: Array,
        offsets: Array | None = None,
    ) -> str:
        """`source @ matrix.T + offsets`, for the matrix of `shape` with these entries. `rows` is ascending."""
        if shape[0] * shape[1] <= max(self._dense_limit, 4 * len(entries)):
            matrix = np.zeros(shape, np.float32)
            matrix[rows, columns] = entries
            return self.add(
                "Gemm", source, matrix, np.zeros(shape[0], np.float32) if offsets is None else offsets, transB=1
            )
        product = self._gathered(source, shape[0], rows, columns, entries)
        return product if offsets is None else self.add("Add", product, offsets)

    def pick(self, source: str, width: int, picks: Ints) -> str:
        if np.array_equal(picks, np.arange(width)):
            return source
        return self.linear(source, (len(picks), width), np.arange(len(picks)), picks, np.ones(len(picks), np.float32))

    def _gathered(self, source: str, count: int, rows: Ints, columns: Ints, entries: Array) -> str:
        """Rows of like length are padded to one block, so that the graph grows with the entries alone."""
        lengths = np.bincount(rows, minlength=count)
        starts = np.cumsum(lengths) - lengths
        widths = 2 ** np.ceil(np.log2(np.maximum(lengths, 1))).astype(np.int64)
        columns, entries = np.append(columns, 0), np.append(entries, 0).astype(np.float32)
        blocks = []
        for width in np.unique(widths):
            block, steps = widths == width, np.arange(width)
            picked = np.where(steps < lengths[block, None], starts[block, None] + steps, -1)
            picked = picked[:, 0] if width == 1 else picked
            products = self.add("Gather", source, columns[picked], axis=1)
            if (entries[picked] != 1).any():
                products = self.add("Mul", products, entries[picked])
            blocks.append(products if width == 1 else self.add("MatMul", products, np.ones(width, np.float32)))
        if len(blocks) == 1:
            return blocks[0]
        order = np.argsort(np.argsort(widths, kind="stable"))
        return self.add("Gather", self.add("Concat", *blocks, axis=1), order, axis=1)
