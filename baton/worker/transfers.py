"""What every rank does to fit its transport in: into its share of the GPU, and among its worker's other ranks."""

import dataclasses
import math

import torch

from baton.hardware.gpus import DEFAULT_FRACTION
from baton.settings import EngineSettings
from kv_transfer.transports.nccl.device_lock import DeviceLock, random_lock_order
from model_engine.distributed import Group


def less_staging(settings: EngineSettings, staging_bytes: int) -> EngineSettings:
    """The settings to size the KV pool by. Sizing counts only what torch holds, which ipc's staging is not."""
    if not staging_bytes:
        return settings
    total_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    fraction = (settings.gpu_memory_fraction or DEFAULT_FRACTION) - staging_bytes / total_bytes
    thousandths = max(1, math.floor(1000 * fraction))
    return dataclasses.replace(settings, gpu_memory_fraction=thousandths / 1000)


def share_addresses(group: Group, address: bytes, device_lock: DeviceLock, role: str) -> list[bytes]:
    """Every rank's transport address. The ranks also take rank 0's place in the order of workers.

    Prefill workers come early in it, so that a decode worker's steps do not wait while a prompt is computed elsewhere.
    """
    orders = group.exchange(b"%d" % random_lock_order(early=role == "prefill"))
    device_lock.order = int(orders[0])
    return group.exchange(address)
