"""What the tests of the checker share."""

import numpy as np
import onnxruntime

from propc.checking import check_proofs
from propc.compiler.system import Models
from propc.runtime.checker.claims import claims_of
from propc.runtime.checker.subject import Subject


def runtime(model, optimised):
    """A function from a batch of inputs to ONNX Runtime's outputs."""
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    dtype = np.float32 if session.get_inputs()[0].type == "tensor(float)" else np.float64
    return lambda x: session.run(None, {"x": np.asarray(x).astype(dtype)})[0].astype(np.float64)


def subjects(spec, model):
    models = Models(spec.compiled, model)
    claims = (claim for prop in spec.compiled.properties for claim in claims_of(prop.statement))
    return [Subject(claim, models, spec.compiled.arithmetic) for claim in claims]


def accepts(proofs, spec, model):
    return check_proofs(proofs, spec.compiled, Models(spec.compiled, model)).accepted
