"""The kernel that gives several passes their turns, plane by plane."""

from chunkplan._kernels.cpu.memory import launch, word


def run(passes: int, addresses: int, count: int, planes: int) -> None:
    """At the address `passes` are `count` pairs of addresses: a kernel's and its frame's."""
    for plane in range(planes):
        for i in range(count):
            launch(word(passes, 2 * i), word(passes, 2 * i + 1), addresses, plane, plane + 1)
