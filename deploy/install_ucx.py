"""`python install_ucx.py CHANNEL PREFIX` installs conda-forge's UCX, which unlike the wheel's has RDMA beside CUDA.

It needs py-rattler. The packages have PREFIX written into them, so they must stay there.
"""

import asyncio
import sys
from pathlib import Path

import rattler

# A version that the libucxx of constraints.txt accepts, for the CUDA of its wheel. 1.20.1 fails check_ucx.py.
PACKAGES = ["ucx ==1.19.1", "cuda-version 13.*", "rdma-core 65.*"]
# The folder goes first in the loader's search, so it keeps only what is UCX's or RDMA's, and not its own libstdc++.
NOT_KEPT = ["libstdc++", "libgcc_s", "libgomp", "libatomic", "libitm", "libquadmath", "libsystemd", "libudev", "libcap"]


async def install(channel: str, prefix: Path) -> None:
    records = await rattler.solve([channel], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
    for name in NOT_KEPT:
        for path in (prefix / "lib").glob(f"{name}*"):
            path.unlink()


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], Path(sys.argv[2])))
