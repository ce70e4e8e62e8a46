"""The errors of the video stages."""

# The media core takes the runtime's plain errors from here, since it may not import the runtime.
from streamkit import ArgumentError as ArgumentError
from streamkit import InputError as InputError
from streamkit import StreamkitError
from streamkit import UsageError as UsageError


class DecodeError(StreamkitError):
    """A source cannot be opened or decoded. FFmpeg's own error, if any, is the `__cause__`."""


class SourceNotFoundError(DecodeError, FileNotFoundError):
    """The file to decode does not exist."""


class SourceTimeoutError(DecodeError, TimeoutError):
    """A server or a camera did not answer in time."""


class TruncatedError(DecodeError):
    """A stored video ends before it should. The frames that it has were emitted first."""


class ModelError(StreamkitError):
    """A model or its config cannot be loaded, or does not fit the tensors that it is given."""


class OutputExistsError(StreamkitError, FileExistsError):
    """A sink will not replace this file, or another run is writing it."""
