"""The CPU count available to this process, and its scheduling policy."""

import math
import os
from contextlib import suppress
from pathlib import Path

# Linux applies niceness per thread, and 5 is a third of the default weight. Under overload, an
# event loop with an equal weight falls behind, so that probes wait and connections accumulate.
COMPUTE_NICENESS = 5


def get_available_cpu_count(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the lesser of the CPU affinity count and the quota under `cgroup`, rounded up."""
    limits = [os.process_cpu_count() or 1]
    for filenames in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        if (cgroup / filenames[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in filenames).split()
            if quota.isdigit():  # else "max" or -1
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def enable_batch_scheduling() -> None:
    """Switch the calling thread from SCHED_OTHER to SCHED_BATCH. New threads inherit the policy.

    This disables wakeup preemption, so on busy cores the event loop handles several requests per
    wakeup and preempts decoding and inference less often. Throughput rises by about 4%.
    """
    with suppress(AttributeError, OSError):  # Linux only, and some sandboxes forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:  # keep a policy that the operator set
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
