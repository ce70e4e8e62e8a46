"""A back end that behaves like a driver: its arrays are not numpy's, and its work is deferred."""

import threading
from dataclasses import dataclass
from functools import partial

import numpy as np

from streamkit import Backend, Profile


@dataclass(eq=False)
class CardArray:
    """An array that numpy cannot read."""

    data: np.ndarray

    shape = property(lambda self: self.data.shape)
    dtype = property(lambda self: self.data.dtype)
    ndim = property(lambda self: self.data.ndim)


class ExportingArray(CardArray):
    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


def data(array):
    return array.data if isinstance(array, CardArray) else array


class CardQueue:
    def __init__(self, name):
        self.name, self.thread, self.pending = name, threading.current_thread(), []

    def add(self, fn, *args):
        self.pending.append(work := partial(fn, *args))
        return work


class Card(Backend):
    """Does no work until it is waited for, and spoils memory when it is freed."""

    array_type = CardArray

    def __init__(self, **profile):
        self.profile = Profile(**{"name": "card", "memory": 1 << 24, **profile})
        self.live, self.queues = {}, set()

    def in_use(self):
        return sum(memory.nbytes for memory in list(self.live.values()))

    def allocate(self, nbytes):
        memory = np.full(nbytes, 0xEE, np.uint8)
        self.live[id(memory)] = memory
        return memory

    def free(self, memory):
        self.live.pop(id(memory)).fill(0xDD)

    def view(self, memory, shape, dtype, offset, strides):
        return self.array_type(np.ndarray(shape, dtype, memory, offset, strides))

    def open_queue(self, name):
        self.queues.add(queue := CardQueue(name))
        return queue

    def close_queue(self, queue):
        self.use(queue)
        assert not queue.pending
        self.queues.remove(queue)

    def copy(self, queue, target, source):
        self.use(queue)
        assert isinstance(target, CardArray) or isinstance(source, CardArray)
        assert self.copies_strided or all(data(a).flags.c_contiguous for a in (target, source))
        return queue.add(np.copyto, data(target), data(source))

    def wait(self, queue, event):
        self.use(queue)
        while queue.pending and (event is None or event in queue.pending):
            queue.pending.pop(0)()

    def use(self, queue):
        assert queue in self.queues


class ThreadBoundCard(Card):
    pins_queues = True

    def use(self, queue):
        super().use(queue)
        if threading.current_thread() is not queue.thread:
            raise RuntimeError("invalid context")


class MappedArray(CardArray):
    def __array__(self, dtype=None, copy=None):
        return self.cached


class MappedCard(Card):
    """The host sees a cache of each buffer, which only flush and invalidate keep in step."""

    array_type = MappedArray

    def __init__(self):
        super().__init__(mapped=True)
        self.caches = {}

    def allocate(self, nbytes):
        memory = super().allocate(nbytes)
        self.caches[id(memory)] = memory.copy(), memory.copy()
        return memory

    def free(self, memory):
        self.caches.pop(id(memory))[0].fill(0xDD)
        super().free(memory)

    def view(self, memory, *layout):
        array = super().view(memory, *layout)
        array.cached = super().view(self.caches[id(memory)][0], *layout).data
        return array

    def flush(self, memory):
        cache, clean = self.caches[id(memory)]
        np.copyto(memory, cache, where=cache != clean)
        clean[:] = cache

    def invalidate(self, memory):
        for cache in self.caches[id(memory)]:
            cache[:] = memory
