"""A process of `cameras.watch`. It reads its `Share` from standard input, which is a connection, and answers there."""

import logging
import os
import signal
import threading
from contextlib import closing, suppress
from multiprocessing.connection import Connection

from pipeline.detector import Detector
from pipeline.errors import PipelineError, options_spelled
from pipeline.job.cameras import LogMessage, Share
from pipeline.results import Detections
from pipeline.video import public_name


class _Sender(logging.Handler):
    """Sends results and log messages, from any thread. Once the job has hung up, they go nowhere."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending, suppress(OSError):
            self._connection.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(LogMessage(record.levelno, record.getMessage()))


def _watch(share: Share, sender: _Sender) -> None:
    # A name can depend on which other URLs a process has seen, so the job's own are used.
    names = {public_name(url): name for url, name in share.cameras.items()}
    with Detector(share.model, **share.detector_options) as detector:
        results = detector.stream(list(share.cameras), **share.stream_options)
        with closing(results):  # type: ignore[type-var]
            for result in results:
                result.source = names[str(result.source)]
                if isinstance(result, Detections):
                    result.names = ()  # the job has them, and there may be thousands
                    result.overlay = None
                sender.send(result)


def _interrupt_at_hang_up(connection: Connection) -> None:
    """The job sends nothing after the share, so the connection can be read again only when it has been closed."""
    connection.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    connection = Connection(0)
    sender = _Sender(connection)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt, EOFError):
        share: Share = connection.recv()
        threading.Thread(target=_interrupt_at_hang_up, args=(connection,), daemon=True).start()
        os.chdir(share.working_folder)
        log = logging.getLogger("pipeline")
        log.addHandler(sender)
        log.setLevel(share.log_level)
        try:
            with options_spelled(share.spelling):
                _watch(share, sender)
        except PipelineError as error:
            sender.send(error)
        else:
            sender.send(None)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it is ending anyway


if __name__ == "__main__":
    main()
