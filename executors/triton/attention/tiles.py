"""How each attention kernel tiles its work."""

from typing import NamedTuple

import torch

# Cards with less shared memory for a block than Hopper's 227 KiB get the small tiles.
ROOMY = 200 << 10
# With fewer rounds of programs than this, the one with the longest list runs on when the others are done.
_FEWEST_ROUNDS = 4


class Tiling(NamedTuple):
    # A program owns this many queries or keys, and steps over that many of the other kind at a time.
    rows: int
    step: int
    # Whether full and mixed tiles get a loop each. With one loop, the mask lies behind a branch.
    has_two_loops: bool
    warps: int
    stages: int
    # A limit for each thread, which lets more programs share a processor.
    registers: int | None = None
    # Whether the loop's tiles come by descriptors. Each program takes microseconds to set those up.
    has_descriptors: bool = False


class Tilings(NamedTuple):
    forward: Tiling
    queries: Tiling
    keys: Tiling
    # Whether the sums for keys and for values need a program each, as both do not fit in registers.
    splits_keys: bool = False
    # How many programs for the keys share a processor.
    resident: int = 1


# By head size. Measured on an H100.
_LARGE = {
    64: Tilings(
        Tiling(64, 64, False, 4, 3, 128),
        Tiling(64, 64, False, 4, 3, 168),
        Tiling(64, 32, True, 4, 3, 168),
        resident=3,
    ),
    128: Tilings(
        Tiling(64, 64, False, 4, 3), Tiling(64, 32, True, 4, 3), Tiling(64, 32, False, 4, 3), resident=2
    ),
    256: Tilings(
        Tiling(128, 64, True, 8, 2, has_descriptors=True),
        Tiling(128, 32, False, 8, 3, has_descriptors=True),
        Tiling(128, 32, False, 8, 3, has_descriptors=True),
        True,
    ),
}
# By the bytes of a head. These fit in 99 KiB, and are not tuned.
_SMALL = {
    128: Tilings(Tiling(64, 64, False, 4, 3), Tiling(64, 32, False, 4, 3), Tiling(64, 32, False, 4, 3)),
    256: Tilings(Tiling(64, 32, False, 4, 2), Tiling(64, 32, False, 4, 2), Tiling(64, 32, False, 4, 2)),
    512: Tilings(Tiling(32, 32, False, 4, 2), Tiling(32, 32, False, 4, 2), Tiling(32, 32, False, 4, 2), True),
    1024: Tilings(
        Tiling(16, 16, False, 4, 1), Tiling(16, 16, False, 4, 1), Tiling(16, 16, False, 4, 1), True
    ),
}


def padded(channels: int) -> int:
    """Triton's tensors have sizes that are powers of two, and its products need 16 channels."""
    return max(1 << (channels - 1).bit_length(), 16)


def tilings(channels: int, dtype: torch.dtype, shared_bytes: int) -> Tilings:
    # A product in float32 splits its operands in registers. From those, Triton 3.6 can get the products of
    # 64 rows wrong on Hopper.
    if dtype is torch.float32:
        return _SMALL[max(padded(channels) * 4, 512)]
    if shared_bytes < ROOMY:
        return _SMALL[max(padded(channels) * 2, 128)]
    return _LARGE[max(padded(channels), 64)]


def parts_of_group(group: int, programs: int, tilings: Tilings, processors: int) -> int:
    """Over how many programs to spread the heads that share their keys."""
    enough = _FEWEST_ROUNDS * tilings.resident * processors // (1 + tilings.splits_keys)
    return next(n for n in range(1, group + 1) if group % n == 0 and (n == group or n * programs >= enough))
