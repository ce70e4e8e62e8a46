"""What a prompt needs to know of a video and of the frames that were taken from it."""

from dataclasses import dataclass
from typing import final


@final
@dataclass(kw_only=True)
class VideoMetadata:
    """Stands in for the class of this name in transformers, and adds the frames' true `times`.

    So transformers' code can read it, to build a prompt of several videos: with Qwen3-VL,
    `processor.replace_video_token(inputs, 0)` gives the text that stands for one. Take it out of
    the inputs before the model is called.

    Attributes:
        total_num_frames: Those from which some were taken: of the video, or from `start` to `end`.
        fps: The whole video's average rate.
        duration: How long those frames last.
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
        return (
            len(self.frames_indices)
            / self.total_num_frames
            * (self.total_num_frames / self.duration)
        )
