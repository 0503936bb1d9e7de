"""Repair of a random network whose first output is too large on a hundredth of its range."""

from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import propc
from jobs import Job


def save_network(path, sizes, random):
    """A dense ReLU network. Returns a function that runs it on rows of inputs."""
    nodes, weights, source = [], [], "x"
    for k, (before, after) in enumerate(pairwise(sizes)):
        for name, shape in ((f"w{k}", (before, after)), (f"b{k}", (after,))):
            weights.append(numpy_helper.from_array(random.normal(0, before**-0.5, shape).astype(np.float32), name))
        nodes.append(helper.make_node("Gemm", [source, f"w{k}", f"b{k}"], [f"z{k}"]))
        nodes.append(helper.make_node("Relu", [f"z{k}"], [source := f"h{k}"]))
    ends = (("x", sizes[0]), (nodes[-2].output[0], sizes[-1]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", size]) for name, size in ends)
    graph = helper.make_graph(nodes[:-1], "random", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return lambda points: onnxruntime.InferenceSession(path).run(None, {"x": points.astype(np.float32)})[0]


def jobs(scratch, scale, random):
    sizes = (4, *[round(12 * scale**0.5)] * 3, 3)
    model, spec, fixed = scratch / "model.onnx", scratch / "spec.prop", scratch / "fixed.onnx"
    limit = np.quantile(save_network(model, sizes, random)(random.uniform(-1, 1, (20_000, 4)))[:, 0], 0.99)
    spec.write_text(f"input x[4] in [-1, 1]\noutput y[3]\nproperty capped {{ require y[0] <= {limit:.5f} }}")

    def call():
        assert propc.repair(spec, model, fixed).repaired

    def proofs():
        assert not propc.certify(spec, model).certified and propc.certify(spec, fixed).certified

    words = "repair", spec, "--model", model, "-o", scratch / "command.onnx"
    yield Job("repair", "-".join(map(str, sizes)), call, "certify before and after", proofs, words)
