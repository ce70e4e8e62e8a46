"""The errors that streamkit raises itself. A stage's own exceptions pass through unchanged."""


class StreamkitError(Exception):
    """The base of every error that streamkit and its stages define."""


class ArgumentError(StreamkitError, ValueError):
    """An argument has a value that cannot work."""


class JointError(StreamkitError, TypeError):
    """Two parts were joined, and the second cannot take what the first gives."""


class InputError(StreamkitError, ValueError):
    """A stage was given an item that it cannot process."""


class UsageError(StreamkitError, RuntimeError):
    """A call does not fit the object or the state that it is in."""


class ClosedError(StreamkitError):
    """The run, queue or operator has stopped and takes no more work."""


class NoResultError(StreamkitError):
    """The item given to `Run.call` left the pipeline without a result of its own."""


class StageTimeoutError(StreamkitError, TimeoutError):
    """A stage spent longer on one item than its `timeout`."""


class StallError(StreamkitError):
    """The branches of a `Fork` wait for each other, and no bounded buffer can free them."""
