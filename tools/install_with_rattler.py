"""Install a conda environment file without conda: `install_with_rattler.py environment.yml PREFIX`."""

import asyncio
import os
import sys
from pathlib import Path

import rattler
import yaml


async def install(specification: Path, prefix: Path) -> None:
    environment = yaml.safe_load(specification.read_text())
    machine = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    packages = await rattler.solve(
        environment["channels"], environment["dependencies"], virtual_packages=machine
    )
    print(f"Installing {len(packages)} packages into {prefix}", flush=True)
    await rattler.install(packages, prefix.absolute(), show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]), Path(sys.argv[2])))
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
