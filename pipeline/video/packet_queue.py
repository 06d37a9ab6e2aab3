"""Reading a stream's packets on a thread, so that a slow decoder does not leave them in the network's buffers."""

import time
from collections import deque
from collections.abc import Iterator
from threading import Condition, Thread

import av

MAX_BYTES = 64 << 20


class PacketQueue:
    """Iterate over it for the packets. Call `close` before their video is closed."""

    def __init__(self, packets: Iterator[av.Packet]) -> None:
        self.was_full = False
        self.has_ended = False  # nothing more is read, though packets may still wait
        self.waited = 0.0  # seconds, of the packet that was taken last
        self._changed = Condition()
        self._waiting: deque[tuple[av.Packet, float]] = deque()  # each with the time of its arrival
        self._bytes = 0
        self._is_stopped = False
        self._error: BaseException | None = None
        self._thread = Thread(target=self._read, args=(packets,), name="pipeline-video", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[av.Packet]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self.has_ended)
                if not self._waiting:
                    break
                packet, arrival = self._take()
            self.waited = time.monotonic() - arrival
            yield packet
        if self._error is not None:
            raise self._error

    def skip_to_newest_keyframe(self) -> int:
        """Drop the packets that wait before the last keyframe, if there is one. Returns their number."""
        with self._changed:
            keyframes = (index for index, (packet, _) in enumerate(self._waiting) if packet.is_keyframe)
            count = max(keyframes, default=0)
            for _ in range(count):
                self._take()
        return count

    def stop(self) -> None:
        """Read no further packet. None is lost: the iteration ends after those that have been read."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _take(self) -> tuple[av.Packet, float]:
        packet, arrival = self._waiting.popleft()
        self._bytes -= packet.size
        self._changed.notify_all()
        return packet, arrival

    def _read(self, packets: Iterator[av.Packet]) -> None:
        try:
            for packet in packets:
                with self._changed:
                    self._waiting.append((packet, time.monotonic()))
                    self._bytes += packet.size
                    self._changed.notify_all()
                    while self._bytes > MAX_BYTES and not self._is_stopped:
                        self.was_full = True
                        self._changed.wait()
                    if self._is_stopped:
                        return
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self.has_ended = True
                self._changed.notify_all()
