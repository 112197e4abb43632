"""Fails unless the UCX that ucxx loads has RDMA, and can connect over loopback. It needs no device."""

import asyncio
import re
import sys

import ucxx


async def find_fault() -> str | None:
    """The error to exit with, or None if this UCX will do."""
    ucxx.init({"TLS": "^sm", "NET_DEVICES": "lo"})
    version = ".".join(map(str, ucxx.get_ucx_version()))
    description = ucxx.core._get_ctx().context.info  # has a line such as "# component 3 : ib" for each module
    components = re.findall(r"(?m)^#\s+component \d+\s+:\s+(\S+)", description)
    print(f"UCX {version} has {', '.join(components)}")
    if "ib" not in components:
        return f"error: ucxx has loaded a UCX {version} with no RDMA. Is another in BASE_IMAGE's LD_LIBRARY_PATH?"
    try:
        endpoint = await ucxx.create_endpoint_from_worker_address(ucxx.get_worker_address())
    except ucxx.exceptions.UCXError as error:
        return f"error: UCX {version} cannot connect over loopback: {error}. Pin another version in install_ucx.py."
    endpoint.abort()
    return None


if __name__ == "__main__":
    sys.exit(asyncio.run(find_fault()))
