"""Runs jobs in processes that may crash or hang, on this machine or on a Dask cluster.

`pool` hands out jobs, `process` watches over one worker process, and `serve` is what runs in it.
"""

from propc.runtime.workers.messages import Context, Failure, Job
from propc.runtime.workers.pool import LocalPool, Pool
from propc.speclang.errors import PropcError

__all__ = ["Context", "Failure", "Job", "Pool", "open_pool"]


def open_pool(jobs: int, cluster: str | None, memory: int | None = None) -> Pool:
    """`memory` is the most bytes that one job may take. By default, the jobs on a machine share it equally."""
    if jobs < 1 or (jobs > 1 and cluster is not None):
        raise PropcError("give either a positive number of jobs or a cluster", hint="a cluster sets its own size")
    if cluster is None:
        return LocalPool(jobs, memory)
    try:
        from propc.runtime.workers.cluster import ClusterPool
    except ImportError as error:
        hint = 'install the extra, with `pip install ".[cluster]"` in a clone'
        raise PropcError(f"a cluster needs Dask: {error}", hint=hint) from error
    return ClusterPool(cluster, memory)
