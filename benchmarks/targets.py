"""The speed and memory targets. A script records its figure under the target's key."""

from typing import NamedTuple


class Target(NamedTuple):
    text: str
    limit: float
    is_floor: bool = True
    is_speed_up: bool = False  # Over a peer, and so shown in the plot.


def speed_up(text: str, limit: float) -> Target:
    return Target(text, limit, is_speed_up=True)


def at_most(text: str, limit: float) -> Target:
    return Target(text, limit, is_floor=False)


TARGETS = {
    "acasxu seconds": at_most("All 186 ACAS Xu instances, seconds", 20),
    "acasxu megabytes": at_most("Their peak memory, MB", 2000),
    "search alone": speed_up("ACAS Xu search, against vibecheck", 20),
    "solving": speed_up("ACAS Xu search and check, against vibecheck", 7),
    "whole process": speed_up("ACAS Xu whole process, against vibecheck", 4),
    "check over search": at_most("Checking over searching, on ACAS Xu", 2),
    "certificate bytes": at_most("Median certificate, bytes", 50_000),
    "float32 proofs": Target("ACAS Xu proofs for float32, of 139", 137),
    "families lead": Target("Instances solved beyond the best peer, of 120", 1),
    "families ratio": speed_up("Thirty families, against the closest peer", 2),
    "families megabytes": at_most("Their peak memory, MB", 8000),
    "reading": speed_up("Reading VNN-LIB, against the C++ parser", 2),
    "reading memory": at_most("Reading, peak memory over file size", 15),
    "reading growth": at_most("Reading ten times the size, over the time", 12),
    "compile over import": at_most("Compiling an ACAS Xu spec, over importing the libraries", 1.5),
    "compile family": at_most("Compiling robustness on 10,000 images, seconds", 10),
    "report overrun": at_most("Past the time-out, with reports on 100,000 members, seconds", 1),
    "step mean": speed_up("Training step, mean against auto_LiRPA", 2),
    "step least": speed_up("Training step, least against auto_LiRPA", 1),
    "step mean on a GPU": speed_up("Training step on a GPU, mean against auto_LiRPA", 10),
    "to certified": speed_up("Time to a certified network, against auto_LiRPA", 3),
    "repaired": Target("ACAS Xu networks repaired, of 40", 40),
    "repair seconds": at_most("Median repair, seconds", 36),
    "agreement mean": Target("Mean agreement after repair, percent", 99.85),
    "agreement least": Target("Least agreement after repair, percent", 99.4),
    "suite on processes": Target("ACAS Xu on two local workers, against one", 1.7),
    "suite on Dask": Target("ACAS Xu on two Dask workers, against one", 1.7),
    "slow suite on processes": Target("Its slowest instances on two local workers, against one", 1.7),
    "slow suite on Dask": Target("Its slowest instances on two Dask workers, against one", 1.7),
}
