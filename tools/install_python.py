"""Install conda-forge's Python, for a machine that lacks our version: `install_python.py VERSION FOLDER`."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(version: str, prefix: Path) -> None:
    wanted = [f"python {version}.*", "python-gil"]
    packages = await rattler.solve(["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect())
    print(f"Installing Python {version} into {prefix}", flush=True)
    await rattler.install(packages, prefix.absolute(), show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], Path(sys.argv[2])))
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
