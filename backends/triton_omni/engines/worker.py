"""The thread that drives a stage: take messages, step, send what was made."""

import gc
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue

import torch

from triton_omni.engines.stage import Job, Stage
from triton_omni.protocol.errors import RequestError, Status
from triton_omni.protocol.messages import Abort, Describe, Description, FromStage, Start, ToStage


class Worker:
    """Loads the stage on its own thread too, since torch's device, mode and thread pool are per thread."""

    def __init__(self, load: Callable[[], Stage], device: str, send: Callable[[str, list[FromStage]], None]):
        self._send = send
        self._inbox: SimpleQueue[tuple[str, Sequence[ToStage], float] | None] = SimpleQueue()
        self._made: dict[str, list[FromStage]] = defaultdict(list)  # by caller
        self._jobs: dict[str, Job] = {}
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(load, device, loaded), daemon=True)
        self._thread.start()
        loaded.result()

    def submit(self, caller: str, messages: Sequence[ToStage]) -> None:
        self._inbox.put((caller, messages, time.monotonic()))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    @torch.inference_mode()
    def _run(self, load: Callable[[], Stage], device: str, loaded: Future[None]) -> None:
        try:
            if device.startswith("cuda"):
                torch.cuda.set_device(device)
                # cuDNN's attention builds a plan for each new shape, and every prompt has its own length.
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._stage = load()
        except BaseException as error:
            loaded.set_exception(error)
            return
        # A full collection of all that the imports made would stall a step for a tenth of a second.
        gc.collect()
        gc.freeze()
        loaded.set_result(None)
        busy = False
        while self._receive(wait=not busy):
            self._settle()
            try:
                busy = self._stage.step()
            except Exception as error:
                busy = False
                for job in self._jobs.values():
                    job.fail(error)
            self._settle()

    def _receive(self, wait: bool) -> bool:
        """Handle all that has arrived. False once closed."""
        try:
            while item := self._inbox.get(wait, timeout=1.0):
                wait = False
                caller, messages, arrived = item
                for message in messages:
                    self._handle(caller, message, arrived)
        except Empty:
            return True
        return False

    def _handle(self, caller: str, message: ToStage, arrived: float) -> None:
        job = self._jobs.get(message.job)
        if isinstance(message, Describe):
            self._made[caller].append(Description(message.job, self._stage.info))
        elif isinstance(message, Start):
            if job is None:
                job = Job(message, lambda made: self._made[caller].append(made), arrived)
                self._jobs[job.id] = job
                with job.guard():
                    self._stage.add(job)
        elif job is None or job.ended:
            return
        elif isinstance(message, Abort):
            job.finish("abort")
        else:
            with job.guard():
                self._stage.feed(job, message)

    def _settle(self) -> None:
        """Jobs are freed before their end is sent, so `Finished` means that the stage has let go."""
        now = time.monotonic()
        for job in list(self._jobs.values()):
            if now > job.deadline:
                job.fail(RequestError(Status.DEADLINE_EXCEEDED, "the request ran out of time"))
            if job.ended:
                with job.guard():
                    self._stage.remove(self._jobs.pop(job.id))
        while self._made:
            self._send(*self._made.popitem())
