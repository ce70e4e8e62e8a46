"""Tells those who come from torchcodec, OpenCV, decord or ffmpeg what to write here."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

Class = TypeVar("Class", bound=type[Any])


def advising(instead: Mapping[str, str], usage: str = "") -> Callable[[Class], Class]:
    """Make a class explain what it lacks. Type checkers see nothing of this.

    Args:
        instead: The advice for attributes of other libraries. A key has names between spaces.
        usage: Is added to the error of a call that does not fit the constructor's arguments.
    """

    def decorate(cls: Class) -> Class:
        absent = {name: advice for names, advice in instead.items() for name in names.split()}
        # A `__getattr__` would slow down the attributes that exist, and frames have many uses.
        for name, advice in absent.items():
            setattr(cls, name, _Absent(name, advice))
        changed: Any = cls
        changed.__dir__ = lambda self: [name for name in object.__dir__(self) if name not in absent]
        if usage:
            changed.__init__ = _with_usage(cls.__init__, usage)
        return cls

    return decorate


class _Absent:
    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice = name, advice

    def __get__(self, instance: object, cls: type) -> NoReturn:
        raise AttributeError(f"{cls.__name__} has no {self._name!r}; {self._advice}")


def _with_usage(init: Callable[..., None], usage: str) -> Callable[..., None]:
    @functools.wraps(init)
    def checked(*args: Any, **keywords: Any) -> None:
        try:
            init(*args, **keywords)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise  # The arguments did fit, and the constructor itself raised this.
            raise TypeError(f"{str(error).replace('.__init__', '')}; {usage}") from None

    return checked
