"""ONNX's own test cases for single nodes, with every input but the first made an initializer."""

import importlib
import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as cases

import propc
from propc.compiler.evaluation import Evaluator
from propc.compiler.model import Model
from propc.compiler.net import NoRule
from propc.compiler.onnx_import.moves import MOVED
from propc.compiler.onnx_import.walk import RULES

# The cases of these need a first input that is not float32, or holds whole numbers.
OPERATORS = sorted((RULES.keys() | MOVED.keys()) - {"Cast", "Equal", "OneHot", "Trilu", "Where"})
NEWEST_IR, NEWEST_OPSET = 10, 22  # ONNX writes its cases for versions that ONNX Runtime may not know yet.
REFUSED = "`mode`|`reduction`|training|exponent|spatial axes|`dilations`|empty tensor|the output|not finite"


def cases_of(operator):
    """Importing a module makes its cases. Collecting those of every operator takes far longer."""
    name = {"BatchNormalization": "batch_normalization"}.get(operator, operator.lower())
    importlib.import_module(f"{cases.__name__}.{name}")
    return [case for case in cases._NodeTestCases if [node.op_type for node in case.model.graph.node] == [operator]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("operator", OPERATORS)
def test_standard_cases(operator):
    matched = 0
    for case in cases_of(operator):
        (first, *rest), expected = case.data_sets[0]
        if getattr(first, "dtype", None) != np.float32:
            continue
        proto = onnx.ModelProto.FromString(case.model.SerializeToString())
        proto.ir_version = min(proto.ir_version, NEWEST_IR)
        proto.opset_import[0].version = min(proto.opset_import[0].version, NEWEST_OPSET)
        for declared, value in zip(proto.graph.input[1:], rest, strict=True):
            proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
        try:
            model = Model(proto, case.name)
        except propc.PropcError:  # ONNX Runtime itself does not run it.
            continue
        try:
            found = Evaluator(model.net, np.float64).forward(first.reshape(-1, 1))[0]
        except NoRule as refusal:
            assert re.search(REFUSED, refusal.reason), case.name
        else:
            wanted = np.concatenate([np.ravel(output) for output in expected])
            if not np.allclose(model.run(first.ravel()), wanted, rtol=1e-3, atol=1e-5):
                wanted = model.run(first.ravel())  # Where the two disagree, verdicts are about the runtime.
            np.testing.assert_allclose(found[:, 0], wanted, rtol=1e-3, atol=1e-5, err_msg=case.name)
            matched += 1
    assert matched
