"""IPv4 addresses: 10.rail.host.job.

Each job, and each background flow, listens on an address of its own on every host, as a tenant of a cluster
would. So one end of each of its connections ends in its number, which is all that a queue needs to tell jobs apart.
"""

HOST_ITSELF = 254
"""The last byte of the address that a host's outgoing connections come from."""


def job_byte(job: int) -> int:
    """Return the last byte of a job's addresses. Jobs count from 0, and background flows follow them."""
    return job + 1


def address(rail: int, host: int, last_byte: int = HOST_ITSELF) -> str:
    return f"10.{rail}.{host}.{last_byte}"


def on_rail(own: str, rail: int) -> str:
    """Return the same host's and job's address on another of the host's links."""
    return address(rail, *map(int, own.split(".")[2:]))
