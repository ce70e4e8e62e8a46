"""Unique names for the stages and sources of a run."""

import heapq


class _Suffixes:
    """The numbers from 2 up that tell the repeats of one name apart."""

    def __init__(self) -> None:
        self._highest = 1
        self._returned: list[int] = []  # a heap

    @property
    def all_returned(self) -> bool:
        return len(self._returned) == self._highest - 1

    def take_lowest(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self._highest += 1
        return self._highest

    def give_back(self, number: int) -> None:
        heapq.heappush(self._returned, number)


class Names:
    """Hands out names that are unique among those in use: "Map", "Map#2"."""

    def __init__(self) -> None:
        # For each name in use: the name that was wanted, and the number added to it, if any.
        self._taken: dict[str, tuple[str, int | None]] = {}
        self._suffixes: dict[str, _Suffixes] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def claim(self, wanted: str) -> str:
        name, number = wanted, None
        while name in self._taken:
            number = self._suffixes.setdefault(wanted, _Suffixes()).take_lowest()
            name = f"{wanted}#{number}"
        self._taken[name] = wanted, number
        return name

    def release(self, name: str) -> None:
        wanted, number = self._taken.pop(name)
        if number is not None:
            self._suffixes[wanted].give_back(number)
            if self._suffixes[wanted].all_returned:
                del self._suffixes[wanted]
