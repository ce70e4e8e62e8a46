"""How cores and memory are divided among decoders.

Independent decoders keep cores busier than one decoder's frame threads do. Their price is the
memory for the frames that wait for earlier ones, so frame threads take over where that is too high.
"""

from typing import NamedTuple

# FFmpeg advises against more frame threads than this.
_MOST_FRAME_THREADS = 16
MOST_DECODERS = 16
# Frames that wait for earlier ones may take this much for each core. Where the tasks in hand need
# less, they get only that, though never less than the second figure.
_MOST_BYTES_A_CORE, _LEAST_BYTES_A_CORE = 32_000_000, 4_000_000
# Starting a decoder afresh pays for this many packets. Frame threads run dry at the end of each
# task, so they are given longer ones.
_LEAST_PACKETS, _LEAST_THREADED_PACKETS = 40, 240
# Pictures larger than this pay for it sooner, and short tasks let the decoders end together.
_SMALL_PIXELS = 500_000
# Each task also wakes the event loop, so it is up to twice as long if its frames fit in this.
_TASK_BYTES = 6_500_000
_PACKETS_WORTH_THREADS = 8
# Python has most of the work on a smaller picture, so threads would only wait for its lock. Such
# a video gets one decoder, which reads far ahead so as to meet the event loop seldom.
_PIXELS_WORTH_THREADS = 48 * 48
# At the end of a file, a task of fewer small pictures is not worth the memory of frame threads.
_SHORT_LAST_TASK = 2 * _LEAST_PACKETS
# Frame threads delay each frame, so a live source gets them only if one core may not keep up.
_LIVE_PIXELS_FOR_ONE_CORE = 1920 * 1088
# This much may wait for the consumer even when there is a single decoder.
_READ_AHEAD_FRAMES, _READ_AHEAD_BYTES = 32, 12_000_000


class Division(NamedTuple):
    """How a source's cores are used for now.

    Attributes:
        decoders: How many may run at once.
        cores: How many the task in hand may keep busy.
        spare_bytes: The memory for frames that wait for earlier ones.
    """

    decoders: int
    cores: int
    spare_bytes: int


def share_of(budget: int, sources: int, pixels: int = 0) -> int:
    """Return the cores that each of `sources` may keep busy with pictures of this size."""
    return 1 if 0 < pixels < _PIXELS_WORTH_THREADS else max(1, budget // max(1, sources))


def frames_ahead(budget: int, sources: int, pixels: int) -> int:
    """Return how many frames may wait for the consumer.

    Where sources outnumber cores, each turn on one starts with a cold cache, so turns are longer.
    """
    times = 16 if 0 < pixels < _PIXELS_WORTH_THREADS else 4 if sources > budget else 1
    return times * _READ_AHEAD_FRAMES


def frame_threads(cores: int, packets: int = 0) -> int:
    """Frame threads often wait for each other, so it takes more of them to keep the cores busy.

    Each costs memory and a frame's delay, so only a long task of a stored video gets two more.
    """
    more = 2 if packets >= _SHORT_LAST_TASK else 1
    return min(cores + more, _MOST_FRAME_THREADS) if cores > 1 else 1


def least_packets(cores: int, pixels: int, frame_bytes: float, packets_left: float) -> float:
    """Return the length up to which short GOPs are joined for a decoder with these cores.

    Tasks shrink towards the end of the video, so that the decoders end together.
    """
    if cores > 1:
        return _LEAST_THREADED_PACKETS
    least = max(_LEAST_PACKETS, min(2 * _LEAST_PACKETS, _TASK_BYTES / frame_bytes))
    return min(least * _SMALL_PIXELS // max(pixels, _SMALL_PIXELS), packets_left / 4)


def cores_for(packets: int, cores: int) -> int:
    """Return how many of `cores` it pays to give to a task of this many packets."""
    return cores if packets >= _PACKETS_WORTH_THREADS else 1


def live_cores(budget: int, pixels: int) -> int:
    return min(budget, -(-pixels // _LIVE_PIXELS_FOR_ONE_CORE))


def divide(
    cores: int, packets: int, nbytes: int, other_packets: float, existing: int, pixels: int
) -> Division:
    """Divide a source's `cores` as a task starts.

    Args:
        packets: The length of the task.
        nbytes: The size of its packets and of its wanted frames.
        other_packets: How many more the source has left to decode, in other tasks.
        existing: How many decoders the source already has.
        pixels: The size of a picture.
    """
    most_bytes, tasks_left = cores * _MOST_BYTES_A_CORE, other_packets / packets
    if packets * max(1, pixels / _SMALL_PIXELS) < _SHORT_LAST_TASK:
        tasks_left = max(tasks_left, existing - 1)
    decoders = int(min(cores, MOST_DECODERS, 1 + most_bytes // nbytes, 1.5 + tasks_left))
    spare_bytes = max((decoders - 1) * nbytes, cores * _LEAST_BYTES_A_CORE) if decoders > 1 else 0
    return Division(decoders, cores_for(packets, cores // decoders), spare_bytes)


def read_ahead_room(ahead: int, frames: int, nbytes: int, frame_bytes: int, level: float) -> float:
    """Return how many frames may join those that wait, up to the share `level` of the limits."""
    return min(ahead * level - frames, (_READ_AHEAD_BYTES * level - nbytes) / frame_bytes)


def is_behind(ahead: int, frames: int, nbytes: int, level: float) -> bool:
    """Whether the consumer is too slow, by the frames that are next in line.

    Those of a GOP that had to wait come all at once, so it takes more if they are small.
    """
    read_aheads = 1 if nbytes >= _READ_AHEAD_BYTES * level else 3
    return frames >= read_aheads * ahead * level
