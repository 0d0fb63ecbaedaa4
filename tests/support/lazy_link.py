"""A stand-in for a CUDA stream, whose kernels run in the emulator."""

import ctypes
import threading
from collections import deque
from types import SimpleNamespace

import torch

from hptio.gpu.ring import function_addresses
from tests.support.emulator import Emulator

WORD, OUT = ctypes.c_size_t, ctypes.POINTER(ctypes.c_size_t)


class LazyLink:
    """A stream as slow as CUDA may be: no work is done until something waits for it.

    So a buffer that is read or reused without a wait gives wrong values.
    """

    def __init__(self, gpu):
        self.gpu, self.queue, self.lock = gpu, deque(), threading.Lock()
        self.queued = self.done = 0

    @property
    def handle(self):
        return id(self)

    def runtime(self):
        return SimpleNamespace(launch=self.launch, copy=self.copy_memory)

    def copy_memory(self, target, source, stream):
        (link,) = (each for each in self.gpu.links if each.handle == stream)
        link.enqueue(lambda: ctypes.memmove(target.address, source.address, target.size))

    def launch(self, source, name, shape, arguments, stream, reaches):
        assert stream == self.handle
        self.gpu.launched.append(name)
        self.enqueue(lambda: Emulator().launch(source, name, shape, arguments, 0, reaches))

    def driver(self):
        """What the core calls in place of CUDA's functions."""
        events = [None]

        def create_event(out, flags):
            with self.lock:
                out[0] = len(events)
                events.append(None)

        def copy(device, host, size, stream):
            self.gpu.copied_by_core += size
            self.enqueue(lambda: ctypes.memmove(device, host, size))

        def exported(function, *types):
            def call(*arguments):
                function(*arguments)
                return self.gpu.status if function is copy else 0

            return ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)

        self.functions = [
            exported(lambda stream, context: None, WORD, OUT),
            exported(lambda context: None, WORD),
            exported(create_event, OUT, ctypes.c_uint),
            exported(
                lambda event, stream: events.__setitem__(event, self.record_event()), WORD, WORD
            ),
            exported(lambda event: events[event] and events[event].synchronize(), WORD),
            exported(lambda event: None, WORD),
            exported(copy, WORD, WORD, WORD, WORD),
        ]
        return function_addresses(self.functions)

    def pinned(self, size):
        self.gpu.pinned_bytes += size
        return torch.full((size,), 0xAB, dtype=torch.uint8)

    def wait_for_caller(self):
        assert self.gpu.any_thread or threading.current_thread() is threading.main_thread()
        while self.gpu.callers_work:
            self.enqueue(self.gpu.callers_work.pop(0))

    def wait_for(self, other):
        self.enqueue(other.record_event().synchronize)

    def record_event(self):
        number = self.queued
        return SimpleNamespace(synchronize=lambda: self.run_until(number))

    def copy(self, target, source):
        return self.enqueue(lambda: target.copy_(source))

    def enqueue(self, work):
        with self.lock:
            self.queue.append(work)
            self.queued += 1
            self.gpu.most_in_flight = max(self.gpu.most_in_flight, len(self.queue))
            return self.record_event()

    def run_until(self, number):
        with self.lock, torch.inference_mode():
            while self.done < number:
                self.done += 1
                self.queue.popleft()()
