from testbed.collectives import algorithm_of


def alone_s(kind: str, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> float:
    return algorithm_of(kind).alone_s(members, size, round_trip_s, link_s_per_byte)
