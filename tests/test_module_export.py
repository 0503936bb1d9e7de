"""A captured module as an ONNX graph to ship."""

import numpy as np
import onnx
import pytest
import torch
from modules import MODULES, Function, at_most, average, build, capture
from torch import nn

import propc
from propc.compiler.onnx_io import Session
from propc.compiler.system import Models


def interface(values):
    tensors = {value.name: value.type.tensor_type for value in values}
    return {name: [axis.dim_param or axis.dim_value for axis in own.shape.dim] for name, own in tensors.items()}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_graph_computes_the_module_and_is_certified_like_it(load, name, dtype):
    module, shape = build(name)
    module = module.to(dtype).eval()
    if dtype == torch.float32 and name == "selections":
        module.function = lambda self, x: self.a(x).clamp(-1e6, 1e6)  # A proof must rule out an overflow.
    proto = capture(module, shape).to_onnx()
    onnx.checker.check_model(proto, full_check=True)
    points = torch.randn(5, *shape, dtype=dtype)
    (found,) = Session(proto, name).run({proto.graph.input[0].name: points.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), module(points))

    middle = module(torch.full((1, *shape), 0.5, dtype=dtype)).flatten()
    text = f"input x{list(shape)} in [0.499, 0.501]\noutput y[{len(middle)}]\nproperty p {{ require y[0] <= %r }}"
    for model in (module, proto):
        assert propc.certify(load(text % (middle[0].item() + 0.1)), model, attack=False).certified
        assert not propc.certify(load(text % (middle[0].item() - 1e-6)), model, attack=False).certified


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.ReLU()

    def forward(self, speed, limit):
        return {"speed": speed.double(), "excess": self.inner(speed - limit)}


def test_the_graph_has_the_modules_names_shapes_and_types(load):
    spec = load(
        'input limit in [0, 1]\ninput speed[2] in [2, 3]\noutput excess[2]\noutput y[2]\nhidden h[2] "inner"\n'
        "property p { require excess >= 0.9 and h <= 3.1 and y >= 1.9 }"
    )
    (model,) = Models(spec.compiled, Named()).system(spec.compiled.properties[0].signature).models
    proto = model.to_onnx()
    assert interface(proto.graph.input) == {"speed": ["batch", 2], "limit": ["batch", 1]}
    assert interface(proto.graph.output) == {"speed:0": ["batch", 2], "excess": ["batch", 2]}
    assert [v.type.tensor_type.elem_type for v in proto.graph.output] == [
        onnx.TensorProto.DOUBLE,
        onnx.TensorProto.FLOAT,
    ]
    assert propc.certify(spec, proto, attack=False).certified


@pytest.mark.parametrize(
    ("function", "shape"),
    [(lambda self, x: x - x.mean(0), [1, 2]), (lambda self, x: x.sum(), []), (lambda self, x: x.view(2, 1), [2, 1])],
)
def test_a_module_that_mixes_samples_gets_no_batch_axis(function, shape):
    proto = capture(Function(function)).to_onnx()
    assert interface(proto.graph.input) == {"x": [1, 2]} and interface(proto.graph.output) == {"output": shape}


def test_a_maximum_is_shipped_without_rounding():
    proto = capture(Function(lambda self, x: x.amax(1))).to_onnx()
    assert Session(proto, "").run({"x": np.float32([[1, -1e8], [-1e8, 1]])})[0].tolist() == [1, 1]


def test_the_graph_is_not_given_once_the_module_has_changed():
    model = capture(module := average())
    assert model.to_onnx().graph.input[0].name == "input"
    module.bias.data += 1
    with pytest.raises(propc.PropcError, match="differs from the module"):
        model.to_onnx()


def test_a_report_saves_the_graph_that_it_proved(tmp_path):
    report = propc.certify(at_most(1.1), average())
    assert "graph captured from the module Linear" in str(report)
    report.save_graph(tmp_path / "average.onnx")
    assert propc.certify(at_most(1.1), tmp_path / "average.onnx", attack=False).certified
    assert propc.certify(at_most(0.9), tmp_path / "average.onnx").outcome == "violated"


def test_a_report_without_a_proof_about_a_module_has_no_graph(tmp_path):
    reports = propc.certify(at_most(0.9), average()), propc.certify(at_most(1.1), capture(average()).to_onnx())
    for report in reports:
        with pytest.raises(propc.PropcError, match="no proof about a torch module"):
            report.save_graph(tmp_path / "average.onnx")
    assert not list(tmp_path.iterdir())


def test_of_two_modules_the_user_says_which_graph_to_save(load, tmp_path):
    old, new = average(), average()
    new.bias.data += 0.01
    spec = load(
        "input x[2] in [0, 1]\noutput y\n"
        "property p { runs a of old, b of new\nassume a.x == b.x\nrequire abs(a.y - b.y) <= 0.1 }"
    )
    report = propc.certify(spec, {"old": old, "new": new})
    with pytest.raises(propc.PropcError, match="several modules"):
        report.save_graph(tmp_path / "new.onnx")
    report.save_graph(tmp_path / "new.onnx", new)
    (found,) = Session(onnx.load(tmp_path / "new.onnx"), "").run({"input": np.zeros((1, 2), np.float32)})
    assert found.item() == pytest.approx(0.01)
