"""The cache of machine code."""

import numpy as np

from propc.runtime.native import loop


def source():
    from propc.runtime.native.building import compiled

    @compiled
    def add_scaled(pair, factor, count):
        for row in range(count):
            pair[1][row] += factor * pair[0][row, 1]

    return add_scaled


def test_a_loop_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "user_cache_path", lambda name: tmp_path / name)
    sums, stamps = np.zeros(3), []
    for is_damaged in (False, True, False):
        loop.Loop(source, [])((np.arange(6, dtype=np.int8).reshape(3, 2), sums), -0.5, 2)
        (file,) = (tmp_path / "propc").iterdir()
        stamps.append(file.stat().st_mtime_ns)
        if is_damaged:
            file.write_bytes(file.read_bytes()[:-1])
    assert sums.tolist() == [-1.5, -4.5, 0] and stamps[0] == stamps[1] < stamps[2]
