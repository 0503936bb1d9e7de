"""How much a change of the weights shows in the behaviour: a curvature for each, in a basis that suits its layer.

Dividing a gradient by it favours the changes that the samples hardly see, such as those to a neuron that is active
only where the spec fails.
"""

from collections.abc import Sequence

import numpy as np

from propc.compiler import net
from propc.compiler.evaluation import Evaluator
from propc.runtime.repair.behaviour import Behaviour
from propc.speclang.numbers import Array

_PROBES, _WIDEST_BASIS = 64, 512
_DAMPING = 1e-2  # Of a tensor's mean curvature. Less would move weights further than a linear model of them holds.

Weights = dict[str, Array]


class Metric:
    def __init__(
        self, evaluator: Evaluator, names: Sequence[str], behaviour: Behaviour, count: int, random: np.random.Generator
    ) -> None:
        gradients, moments = [], dict[str, list[Array]]()
        for _ in range(_PROBES):
            batch = behaviour.draw(count)
            outputs, values = evaluator.forward(batch.points)
            # With random signs, a sum's square is on average the sum of the squares.
            signs = random.choice(np.array([-1, 1], outputs.dtype), batch.residuals(outputs).shape)
            pulled = evaluator.pulled(values, batch.on_outputs(signs))
            gradients.append(evaluator.weight_gradients(values, pulled, names))
            for place, node in enumerate(evaluator.nodes):
                if isinstance(node, net.Dense) and node.weight in names and place in pulled:
                    sides = values[node.source] * np.linalg.norm(pulled[place], axis=0), pulled[place]
                    sides = sides[::-1] if node.transposed else sides
                    if tuple(map(len, sides)) == evaluator.weights[node.weight].shape:
                        own = [side @ side.T if len(side) <= _WIDEST_BASIS else np.zeros(0) for side in sides]
                        moments[node.weight] = [
                            a + b for a, b in zip(own, moments.get(node.weight, [np.zeros(())] * 2), strict=True)
                        ]
        self._bases = {
            name: [np.linalg.eigh(moment)[1] if moment.size else None for moment in own]
            for name, own in moments.items()
        }
        self._curvatures = {}
        for name in names:
            curvature = np.mean([self._turned(name, own[name], back=False) ** 2 for own in gradients], axis=0)
            self._curvatures[name] = curvature + _DAMPING * curvature.mean() if curvature.any() else curvature + np.inf

    def _turned(self, name: str, array: Array, back: bool) -> Array:
        left, right = self._bases.get(name, (None, None))
        array = array if left is None else (left if back else left.T) @ array
        return array if right is None else array @ (right.T if back else right)

    def solve(self, gradients: Weights) -> Weights:
        return {
            name: self._turned(name, self._turned(name, gradient, back=False) / self._curvatures[name], back=True)
            for name, gradient in gradients.items()
        }
