"""The orchestrator's connection to one replica, over any transport that can answer a call."""

import secrets
import threading
import time
from collections.abc import Callable

from triton_omni.protocol import wire
from triton_omni.protocol.errors import Status
from triton_omni.protocol.messages import Describe, Description, Failed, Finished, FromStage, Start, ToStage

SILENCE_SECONDS = 8 * wire.HEARTBEAT_SECONDS

Transport = Callable[[wire.Packet], wire.Packet]


class Link:
    """One thread sends all that is queued as one call. While jobs are open, another listens."""

    def __init__(self, transport: Transport, token: str, deliver: Callable[[list[FromStage]], None]) -> None:
        self._transport, self._token, self._deliver = transport, token, deliver
        self._caller = secrets.token_hex(8)
        self._changed = threading.Condition()
        self._queue: list[ToStage] = []
        self._jobs: set[str] = set()
        self._heard = 0.0
        self._listener: threading.Thread | None = None
        self._closed = False
        threading.Thread(target=self._write, daemon=True).start()

    @property
    def load(self) -> int:
        return len(self._jobs)

    def send(self, message: ToStage) -> None:
        with self._changed:
            if isinstance(message, Start | Describe):
                if not self._jobs:
                    self._heard = time.monotonic()
                self._jobs.add(message.job)
                if self._listener is None:
                    self._listener = threading.Thread(target=self._listen, daemon=True)
                    self._listener.start()
            self._queue.append(message)
            self._changed.notify()

    def watch(self) -> None:
        """When a stage's process dies, Triton leaves its listener waiting for ever. Only silence tells."""
        if self._jobs and time.monotonic() - self._heard > SILENCE_SECONDS:
            self._break(f"it has not answered for {SILENCE_SECONDS:.0f} s")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _call(self, messages: list[ToStage], listen: bool) -> wire.Packet:
        return self._transport(
            wire.encode(wire.Call(wire.VERSION, self._token, self._caller, messages, listen))
        )

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if self._closed:
                    return
                messages, self._queue = self._queue, []
            try:
                self._call(messages, listen=False)
            except Exception as error:
                self._break(str(error))

    def _listen(self) -> None:
        try:
            while self._still_listening():
                messages = wire.decode_response(self._call([], listen=True))
                ends = {m.job for m in messages if isinstance(m, Finished | Failed | Description)}
                with self._changed:
                    self._heard = time.monotonic()
                    self._jobs -= ends
                self._deliver(messages)
        except Exception as error:
            if self._listener is threading.current_thread():
                self._break(str(error))

    def _still_listening(self) -> bool:
        with self._changed:
            if self._listener is threading.current_thread() and (self._closed or not self._jobs):
                self._listener = None
            return self._listener is threading.current_thread()

    def _break(self, cause: str) -> None:
        """Fail the open jobs. The next job tries again, with a new listener."""
        with self._changed:
            jobs, self._jobs, self._listener = self._jobs, set(), None
            self._queue.clear()
        self._deliver([Failed(job, Status.STAGE_UNAVAILABLE, cause) for job in jobs])
