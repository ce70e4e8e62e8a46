"""What a prompt needs to know of a video and of the frames that were taken from it."""

from dataclasses import dataclass
from fractions import Fraction
from typing import final

from stages.media._random_access import RandomAccess


@final
@dataclass(kw_only=True)
class VideoMetadata:
    """Stands in for the class of this name in transformers, and adds the frames' true `times`.

    Attributes:
        fps: The video's average rate.
        width: That of the upright source frame. So is `height`.
        frames_indices: The index of each frame that was taken, without any padding.
        times: Their seconds from the first frame, as `FrameInfo.time` has them.
    """

    total_num_frames: int
    fps: float
    width: int
    height: int
    duration: float
    frames_indices: list[int]
    times: list[float]

    @property
    def timestamps(self) -> list[float]:
        """The times as transformers reckons them. They differ from `times` if the rate varies."""
        return [index / self.fps for index in self.frames_indices]

    @property
    def sampled_fps(self) -> float:
        """The frames that were taken from each second, on average."""
        return len(self.frames_indices) / self.total_num_frames * self.fps


def measured_duration(video: RandomAccess) -> float:
    """Return the duration that torchcodec measures, to the last bit, since frame choice follows it.

    That runs from the first timestamp to the end of the last packet, whatever the header says.
    """
    info, facts, count = video.info(), video.coding.facts, video.frame_count()
    tick = Fraction(facts.time_base)
    first, last = round(info.start_time / tick), round((video.time_of(count - 1) or 0) / tick)
    end = first + last + max(1, video.last_packet_duration() or round(facts.period / tick))
    return end * tick.numerator / tick.denominator - first * tick.numerator / tick.denominator
