"""How many threads propc's own loops may use."""

import os


def usable_cores() -> int:
    """Those that this process may run on, or fewer if numba's own setting says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    setting = os.environ.get("NUMBA_NUM_THREADS", "")
    return max(1, min(cores, int(setting))) if setting.isdecimal() else cores
