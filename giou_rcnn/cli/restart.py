"""Start the program again with a setting of glibc's allocator that is read only at launch.

glibc cuts slivers from the ends of each aligned block, which every tensor is, and its thread cache holds on
to them. Freed tensors then cannot merge, and the heap of a CPU run grows to nearly twice what it holds.
"""

import os
import platform
import shutil
import sys
from collections.abc import Mapping

SETTING = "glibc.malloc.tcache_count"


def tuned_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Unchanged if the user has chosen a value, or where tensors are likely to live on a GPU."""
    tunables = environment.get("GLIBC_TUNABLES", "")
    if SETTING in tunables or platform.libc_ver()[0] != "glibc" or shutil.which("nvidia-smi"):
        return dict(environment)
    return {**environment, "GLIBC_TUNABLES": f"{tunables}:{SETTING}=0".lstrip(":")}


def restart_if_needed() -> None:
    """Call it before anything else has happened, since that would happen twice."""
    tuned = tuned_environment(os.environ)
    # Not a notebook or a wrapper that runs our script, which would lose its state.
    is_own_process = sys.orig_argv[-len(sys.argv) :] in (sys.argv, ["giou_rcnn", *sys.argv[1:]])
    if is_own_process and tuned != dict(os.environ):
        os.execve(sys.executable, sys.orig_argv, tuned)
