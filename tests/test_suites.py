"""`propc suite`, and what it outlives."""

import csv
import gzip
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import onnx
import psutil
import pytest
from clusters import Cluster, kill_tree, wait_for
from helpers import DATA, cli, identity, mlp, random_layers

from propc.suites.instances import read_instances
from propc.suites.results import Result, open_results

COUNT = 120
VERDICTS = ["unsat" if row % 3 else "sat" for row in range(COUNT)]


def query(limit, inputs=1):
    lines = [f"(declare-const X_{k} Real) (assert (>= X_{k} -1)) (assert (<= X_{k} 1))" for k in range(inputs)]
    return "\n".join([*lines, f"(declare-const Y_0 Real) (assert (>= Y_0 {limit}))"])


@pytest.fixture
def listing(tmp_path, monkeypatch):
    """Rows with the verdicts `VERDICTS`, in the current folder. The model keeps its weights in another file."""
    monkeypatch.chdir(tmp_path)
    onnx.save(identity(1), "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    for row, verdict in enumerate(VERDICTS):
        Path(f"{row}.vnnlib").write_text(query(0.5 if verdict == "sat" else 2 + row))
    Path("list.csv").write_text("".join(f"model.onnx,{row}.vnnlib,60\n" for row in range(COUNT)))
    return Path("list.csv")


def results(path="out.csv"):
    return list(csv.reader(Path(path).read_text().splitlines()))[1:] if Path(path).exists() else []


def assert_undisturbed():
    assert [row[1:3] for row in results()] == [[f"{row}.vnnlib", verdict] for row, verdict in enumerate(VERDICTS)]
    assert not Path("out.csv.journal").exists()


def started(*options, rows=5):
    """A suite that has written some rows, and is frozen there."""
    command = [sys.executable, "-m", "propc", "suite", "list.csv", "-o", "out.csv", *options]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: len(results()) >= rows)
    process.suspend()
    assert len(results()) < COUNT
    return process


def test_a_suite_goes_on_past_a_bad_instance(tmp_path):
    for name in ("or_then_and", "touch_nonstrict", "missing_operand"):
        shutil.copytree(DATA / "edge_cases" / name, tmp_path / name)
    packed = tmp_path / "or_then_and" / "spec.vnnlib"
    packed.with_suffix(".vnnlib.gz").write_bytes(gzip.compress(packed.read_bytes()))
    packed.unlink()
    rows = [
        [f"{name}/model.onnx", f"{name}/spec.vnnlib"] for name in ("missing_operand", "or_then_and", "touch_nonstrict")
    ]
    rows += [["[('N', 'touch_nonstrict/model.onnx')]", "touch_nonstrict/spec.vnnlib"], rows[1]]
    lines = (
        f'"{model}", {query},{limit}' for (model, query), limit in zip(rows, [9, "60.0", "6e1", 9, 0], strict=True)
    )
    (tmp_path / "list.csv").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    result = cli("suite", tmp_path / "list.csv", "-o", tmp_path / "out.csv")
    header, *results = csv.reader((tmp_path / "out.csv").open())
    assert result.exit_code == 0 and header == ["onnx", "vnnlib", "verdict", "seconds"]
    assert [row[:2] for row in results] == rows
    assert [row[2] for row in results] == ["error", "unsat", "sat", "sat", "timeout"]


def test_a_killed_suite_resumes_and_leaves_no_process(listing):
    process = started("--jobs", "2")
    assert "another run is writing" in cli("suite", listing, "-o", "out.csv").stderr
    workers, before = process.children(), results()
    process.kill(), process.communicate()
    wait_for(lambda: all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers))
    for name, cut in (("out.csv", b"model.onnx,119.vn"), ("out.csv.journal", b'["00ff", "uns')):
        Path(name).write_bytes(Path(name).read_bytes() + cut)
    assert len(workers) == 2 and "resuming" in cli("suite", listing, "-o", "out.csv").stderr
    assert_undisturbed()
    assert all(row in results() for row in before)  # With their seconds, so none was decided again.


def test_a_result_is_not_taken_over_once_its_weights_have_changed(listing):
    kill_tree(started())
    assert results()[1][2] == "unsat"
    Path("weights.bin").unlink()
    onnx.save(mlp([([[500]], [0])]), "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    cli("suite", listing, "-o", "out.csv")
    assert [row[2] for row in results()] == ["sat"] * COUNT


def test_a_suite_outlives_a_killed_process(listing):
    process = started("--jobs", "2")
    process.children()[0].kill(), process.resume()
    assert process.communicate()[0].startswith(f"{COUNT} instance(s)")
    assert_undisturbed()


def test_a_hang_is_a_time_out(listing):
    listing.write_text(listing.read_text().replace(",60\n", ",1.5\n"))
    process = started()
    process.children()[0].suspend(), process.resume()
    assert "did not stop in time" in process.communicate()[1]
    assert [row[2] for row, verdict in zip(results(), VERDICTS, strict=True) if row[2] != verdict] == ["timeout"]


def test_an_instance_that_takes_too_much_memory_is_an_error(listing):
    onnx.save(mlp(random_layers(0, [1, 6000, 6000, 1])), "large.onnx")
    listing.write_text("large.onnx,1.vnnlib,60\nmodel.onnx,1.vnnlib,60\n")
    assert "more than its 0.6 GiB" in cli("suite", listing, "-o", "out.csv.gz", "--memory", 0.6).stderr
    rows = csv.reader(gzip.decompress(Path("out.csv.gz").read_bytes()).decode().splitlines())
    assert [row[2] for row in rows] == ["verdict", "error", "unsat"]


def test_a_cluster_needs_no_shared_disk_and_may_lose_a_worker(listing, tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"), workers=2)) as cluster:
        cluster.wait_for_workers()
        process = started("--cluster", cluster.address, rows=20)
        assert all(psutil.Process(worker.pid).children() for worker in cluster.workers)
        kill_tree(cluster.workers[0]), process.resume()
        assert process.communicate()[0].startswith(f"{COUNT} instance(s)")
        assert_undisturbed()

        Path("out.csv").unlink()
        process = started("--cluster", cluster.file)
        kill_tree(cluster.scheduler), process.resume()
        stderr = process.communicate()[1]
        assert process.returncode == 2 and "lost the cluster" in stderr and "Traceback" not in stderr
    assert "resuming" in cli("suite", listing, "-o", "out.csv").stderr
    assert_undisturbed()


def test_a_loop_of_links_is_one_error(listing):
    Path("loop.onnx").symlink_to("loop.onnx")
    listing.write_text("loop.onnx,1.vnnlib,60\n")
    assert cli("suite", listing, "-o", "out.csv").exit_code == 0 and results()[0][2] == "error"


@pytest.mark.parametrize("mark", ";\t")
def test_a_list_of_networks_is_read_between_other_delimiters(tmp_path, mark):
    (tmp_path / "list.csv").write_text(mark.join(["[('f', 'a.onnx'), ('g', 'b.onnx')]", "q.vnnlib", "9"]))
    (instance,) = read_instances(tmp_path / "list.csv")
    assert (instance.models, instance.timeout) == ({"f": tmp_path / "a.onnx", "g": tmp_path / "b.onnx"}, 9)


def test_a_stored_journal_is_read(listing):
    shutil.copy(DATA / "stored" / "v1" / "results.csv.journal", "out.csv.journal")
    with open_results(Path("out.csv"), read_instances(listing), listing) as opened:
        assert opened.earlier == [Result("a" * 64, "unsat", 0.25), Result("", "error", 0.0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "model.onnx"], "it is an input"),
        (["-o", "notes"], "notes.journal is in the way"),
        (["-o", "out.csv", "--memory", "nan"], "positive number of GiB"),
        (["-o", "out.csv", "--cluster", ""], "address is empty"),
        (["-o", "out.csv", "--cluster", "abacus://127.0.0.1:1"], "cannot reach the cluster"),
        (["-o", "out.csv", "--cluster", "list.csv"], "cannot reach the cluster"),
        (["-o", "out.csv", "--cluster", "tcp://127.0.0.1:1", "--jobs", "2"], "either"),
    ],
)
def test_bad_options_change_no_file(listing, options, message):
    Path("notes.journal").write_text("Mine.")
    files = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli("suite", listing, *options)
    assert result.exit_code == 2 and message in result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == files
