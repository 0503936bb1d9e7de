"""The report files, and the check of leaf artifacts."""

import json
from functools import partial
from xml.etree import ElementTree

import numpy as np

import propc
from jobs import Job
from jobs.repair import save_network
from propc.runtime.leaves.artifact import read_artifact
from propc.runtime.leaves.convert import write_artifact
from propc.runtime.leaves.leaf_check import check_leaves


def jobs(scratch, scale, random):
    yield from reports(scratch, 30 * scale, random)
    yield from leaves(scratch, 10_000 * scale, random)


def reports(scratch, members, random):
    """A family in which about a third fails."""
    model, spec, data = scratch / "model.onnx", scratch / "spec.prop", scratch / "centres.npy"
    run = save_network(model, (6, 40, 40, 4), random)
    np.save(data, centres := random.uniform(-1, 1, (members, 6)))
    spec.write_text(
        "data centres\ninput x[6]\noutput y[4]\nproperty near for i in range(len(centres)) {\n"
        f"assume abs(x - centres[i]) <= 0.05\nrequire y <= {np.quantile(run(centres).max(axis=1), 0.8):.5f} }}"
    )
    search = partial(propc.certify, propc.load(spec, data={"centres": data}), model)
    report, size = search(), f"{members} properties"
    report.save(junit=scratch / "r.xml")
    document, tree = report.to_dict(), ElementTree.parse(scratch / "r.xml")
    yardsticks = {
        "json": ("json.dumps of it", lambda: (scratch / "plain.json").write_text(json.dumps(document, indent=1))),
        "junit": ("ElementTree's write of it", partial(tree.write, scratch / "plain.xml")),
        "html": ("the search that it reports", search),
    }
    for form, yardstick in yardsticks.items():
        yield Job(f"{form} report", size, partial(report.save, **{form: scratch / f"report.{form}"}), *yardstick)


def search_tree(count, size, random):
    """The leaves of random splits of the unit cube."""
    lo, hi = np.zeros((1, size)), np.ones((1, size))
    while len(lo) < count:
        rows = random.permutation(len(lo))[: min(len(lo) // 2 + 1, count - len(lo))]
        axes, new_lo, new_hi = random.integers(size, size=len(rows)), lo[rows], hi[rows]
        cuts = lo[rows, axes] + (hi - lo)[rows, axes] * random.uniform(0.3, 0.7, len(rows))
        hi[rows, axes] = new_lo[np.arange(len(rows)), axes] = cuts
        lo, hi = np.vstack([lo, new_lo]), np.vstack([hi, new_hi])
    return lo, hi


def leaves(scratch, count, random):
    lo, hi = search_tree(count, 5, random)
    for name, overlap in (("leaves check", 0), ("leaves check with overlaps", 0.05)):
        below, above = (hi - lo) * random.uniform(0, overlap, (2, *lo.shape))
        ends, path = ((lo - below).clip(0, 1), (hi + above).clip(0, 1)), scratch / f"leaves_{overlap}.json"
        write_artifact(path, ([0] * 5, [1] * 5), *ends, random.uniform(0.1, 1, (count, 2)), 0)

        def call(path=path):
            assert check_leaves(read_artifact(path), coverage=True)

        reading, words = partial(json.loads, path.read_text()), ("leaves", "check", path, "--coverage")
        yield Job(name, f"{count} leaves in 5 dimensions, with coverage", call, "json.loads", reading, words)
