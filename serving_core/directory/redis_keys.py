"""What the directory keeps in Redis.

The hash tag `{dir}` puts every key in one slot of a Redis Cluster.
"""

_PREFIX = "baton:{dir}:"

WORKERS = _PREFIX + "workers"  # set: the ids that have reported
LEADER = _PREFIX + "leader"  # string: the proxy that moves workers between pools
ANY_PROXY = _PREFIX + "proxy"  # string: there while a proxy lives
TRIAL = _PREFIX + "trial"  # for `baton doctor`


def worker(worker_id: str) -> str:
    """String: that worker's last report, without its block hashes."""
    return f"{_PREFIX}worker:{worker_id}"


def blocks(worker_id: str) -> str:
    """Set: that worker's block hashes. Being stored by holder, they expire with a dead worker."""
    return f"{_PREFIX}blocks:{worker_id}"


def release(secret_tag: str) -> str:
    """String: the release of the processes that have one cluster secret."""
    return f"{_PREFIX}release:{secret_tag}"


def proxy(secret_tag: str) -> str:
    """String: there while a proxy with that cluster secret lives."""
    return f"{_PREFIX}proxy:{secret_tag}"


def reports(database: int = 0) -> str:
    """Channel: every report, whole. Channels, unlike keys, are shared by all of a server's databases."""
    return f"{_PREFIX}reports:{database}"
