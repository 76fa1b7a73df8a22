"""Start the program again with settings of glibc's allocator that are read only at launch."""

import itertools
import os
import platform
import re
import shutil
import sys
from collections.abc import Mapping

NO_RESTART = "GIOU_RCNN_NO_RESTART"
TUNABLES = {
    # glibc cuts slivers from the ends of each aligned block, which every tensor is, and its thread cache
    # holds on to them. Freed tensors then cannot merge, and the heap grows far beyond what is in use.
    "glibc.malloc.tcache_count": 0,
    "glibc.malloc.hugetlb": 1,  # transparent huge pages
}


def tuned_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """The user's own values stay. Nothing changes where tensors are likely to live on a GPU."""
    if platform.libc_ver()[0] != "glibc" or shutil.which("nvidia-smi"):
        return dict(environment)
    given = environment.get("GLIBC_TUNABLES", "")
    added = [f"{name}={value}" for name, value in TUNABLES.items() if f"{name}=" not in given]
    return {**environment, "GLIBC_TUNABLES": ":".join(filter(None, [given, *added]))}


def _is_own_process() -> bool:
    """Not a notebook, debugger or wrapper that runs our script, which would lose its state."""
    command = list(itertools.dropwhile(re.compile(r"-[^cm]+").fullmatch, sys.orig_argv[1:]))
    return command in (sys.argv, ["-m", "giou_rcnn", *sys.argv[1:]])


def restart_if_needed() -> None:
    """Call it before anything else has happened, since that would happen twice."""
    if NO_RESTART in os.environ or not _is_own_process():
        return
    if (tuned := tuned_environment(os.environ)) != dict(os.environ):
        # Marked, because glibc hides the tunables from a privileged program, which would restart for ever.
        os.execve(sys.executable, sys.orig_argv, tuned | {NO_RESTART: "1"})
