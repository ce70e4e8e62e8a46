"""The errors of the video stages."""

# The media core takes the runtime's plain errors from here, since it may not import the runtime.
from streamkit import ArgumentError as ArgumentError
from streamkit import InputError as InputError
from streamkit import StreamkitError
from streamkit import UsageError as UsageError


class DecodeError(StreamkitError):
    """A source cannot be opened or decoded. FFmpeg's own error, if any, is the `__cause__`.

    Damage:
        Damage is a packet that cannot be decoded or gives no frame, or a frame that the decoder had
        to patch. So is a part of a finished HLS stream that cannot be opened, and lost frames in a
        transport stream. With `on_damage="skip"` those count as failed, and are "damaged" events.
        Frames that refer to a skipped one are emitted as the decoder patches them.

        A source that is missing, empty, no video or overwritten meanwhile is an error in any case.
        A file may grow while it is read. Packets before the first keyframe of a stream that was
        joined late are no error: they count as failed, or on a camera as filtered.

        Damage is not found where FFmpeg does not report it, as when it steps over a broken block of
        Matroska or FLV, or in packets that sampling passes over.
    """


class SourceNotFoundError(DecodeError, FileNotFoundError):
    """The file to decode does not exist."""


class SourceTimeoutError(DecodeError, TimeoutError):
    """A server or a camera did not answer in time."""


class TruncatedError(DecodeError):
    """A stored video ends before it should. The frames that it has were emitted first.

    A cut shows to the frame in MP4 and numbered images, and to the byte in Matroska, AVI, FLV and
    ASF. Where a header gives only a duration, it shows if a tenth of that is missing, but at least
    a quarter of a second and four frames, and at most 10 s. MPEG-TS and raw streams declare no
    length, so a cut between their frames shows only if a web server gave the size.

    Video that goes on in another program of a transport stream is this error. Video that moves to
    another PID is followed; from a source that does not seek, that costs one frame, which is
    damage.
    """


class ModelError(StreamkitError):
    """A model or its config cannot be loaded, or does not fit the tensors that it is given."""


class OutputExistsError(StreamkitError, FileExistsError):
    """A sink will not replace this file, or another run is writing it."""
