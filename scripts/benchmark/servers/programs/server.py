"""server.py CLIENT LIBONNXRUNTIME LIBKERNEL WORKERS ENDING

Serves the file `rounds`. Each request runs model.onnx and plays caller.steps. server.c is the same in C.
The three ways to reach ONNX Runtime are here too, so that it runs by itself and imports nothing of ortprobe.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import importlib
import mmap
import os
import runpy
import signal
import sys
import threading
from collections import defaultdict, deque
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

# As in player.h.
TENSOR_LENGTH, PLAY, DO_NOTHING = 256, 0, -1
# As in server.c.
END, STALL = 0, -1

FLOAT, FATAL, FAIL = 1, 4, 1
RELEASE = {
    "tensor": "ReleaseValue",
    "output": "ReleaseValue",
    "options": "ReleaseRunOptions",
    "status": "ReleaseStatus",
    "session": "ReleaseSession",
}


class CApi:
    """ONNX Runtime through its C API. A subclass makes the calls, and says how a handle is held."""

    def __init__(self, library: str, kernel: str, as_integers: bool) -> None:
        self.as_integers = as_integers
        self.ffi = runpy.run_path(str(Path(__file__).parents[4] / "cdefs" / "ort_ffi.py"))["ffi"]
        get_base = ctypes.CDLL(library).OrtGetApiBase
        get_base.restype = ctypes.c_void_p
        self.table = self.ffi.cast("OrtApiBase *", get_base()).GetApi(14)
        self.env = self.create("CreateEnv", FATAL, b"server")
        self.allocator = self.create("GetAllocatorWithDefaultOptions")
        self.session = self.load("model.onnx", kernel)

    def call(self, name: str, *arguments: Any) -> Any:
        """A list is passed as an array of words, and receives what the function writes there."""
        raise NotImplementedError

    def store_float(self, pointer: Any, value: float) -> None:
        raise NotImplementedError

    def check(self, name: str, *arguments: Any) -> None:
        if self.call(name, *arguments):
            raise RuntimeError(f"{name} failed")

    def create(self, name: str, *arguments: Any) -> Any:
        """Does not go through `check`: a part's name must be among the six frames that are recorded."""
        out = [0]
        if self.call(name, *arguments, out):
            raise RuntimeError(f"{name} failed")
        return out[0]

    def load(self, path: str, kernel: str | None = None) -> Any:
        options = self.create("CreateSessionOptions")
        self.check("SetIntraOpNumThreads", options, 1)
        if kernel:
            self.check("RegisterCustomOpsLibrary_V2", options, os.fsencode(kernel))
        session = self.create("CreateSession", self.env, path.encode(), options)
        self.call("ReleaseSessionOptions", options)
        return session

    def make(self, resource: str, size: int) -> Any:
        if resource == "tensor":
            return self.create("CreateTensorAsOrtValue", self.allocator, [size // 4], 1, FLOAT)
        if resource == "options":
            return self.create("CreateRunOptions")
        return self.call("CreateStatus", FAIL, b"refused")

    def infer(self, session: Any, instruction: int) -> Any:
        x = self.make("tensor", 4 * TENSOR_LENGTH)
        self.store_float(self.create("GetTensorMutableData", x), instruction)
        y = self.create("Run", session, 0, [b"x"], [x], 1, [b"y"], 1)
        self.release("tensor", x)
        return y

    def release(self, resource: str, handle: Any) -> None:
        self.call(RELEASE[resource], handle)

    def close(self) -> None:
        self.call("ReleaseSession", self.session)
        self.call("ReleaseEnv", self.env)


class Ctypes(CApi):
    """Holds a handle as an `int` or a `c_void_p`. cffi only finds the function in the table."""

    def call(self, name: str, *arguments: Any) -> Any:
        address = int(self.ffi.cast("uintptr_t", getattr(self.table, name)))
        result = None if name.startswith("Release") else ctypes.c_void_p
        function = ctypes.CFUNCTYPE(result, *[ctypes.c_void_p] * len(arguments))(address)
        passed = [self._array(each) if isinstance(each, list) else each for each in arguments]
        returned = function(*passed)
        if isinstance(arguments[-1], list):
            arguments[-1][0] = self._hold(passed[-1][0])
        return self._hold(returned)

    def store_float(self, pointer: Any, value: float) -> None:
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float))[0] = value

    def _array(self, words: list[Any]) -> Any:
        return ((ctypes.c_char_p if isinstance(words[0], bytes) else ctypes.c_void_p) * len(words))(*words)

    def _hold(self, address: int | None) -> Any:
        return address if self.as_integers else ctypes.c_void_p(address)


class Cffi(CApi):
    """Holds a handle as an `int` or a cffi pointer."""

    def call(self, name: str, *arguments: Any) -> Any:
        function = getattr(self.table, name)
        strings: list[Any] = []
        types = self.ffi.typeof(function).args
        passed = [self._convert(*pair, strings) for pair in zip(types, arguments, strict=True)]
        returned = function(*passed)
        if isinstance(arguments[-1], list):
            arguments[-1][0] = self._hold(passed[-1][0])
        return self._hold(returned) if returned else None

    def store_float(self, pointer: Any, value: float) -> None:
        self.ffi.cast("float *", pointer)[0] = value

    def _convert(self, ctype: Any, value: Any, strings: list[Any]) -> Any:
        if isinstance(value, list):
            return self.ffi.new(ctype, self._convert(ctype.item, value[0], strings))
        if isinstance(value, bytes):
            strings.append(self.ffi.new("char[]", value))
            return strings[-1]
        return self.ffi.cast(ctype, value)

    def _hold(self, pointer: Any) -> Any:
        return int(self.ffi.cast("uintptr_t", pointer)) if self.as_integers else pointer


class Package:
    """The onnxruntime package. An object is released when the last reference to it goes."""

    def __init__(self, kernel: str) -> None:
        self.numpy, self.ort = importlib.import_module("numpy"), importlib.import_module("onnxruntime")
        self.session = self.load("model.onnx", kernel)

    def load(self, path: str, kernel: str | None = None) -> Any:
        options = self.ort.SessionOptions()
        options.intra_op_num_threads = 1
        if kernel:
            options.register_custom_ops_library(kernel)
        return self.ort.InferenceSession(path, options, ["CPUExecutionProvider"])

    def make(self, resource: str, size: int) -> Any:
        return self.ort.OrtValue.ortvalue_from_shape_and_type([size // 4], self.numpy.float32)

    def infer(self, session: Any, instruction: int) -> Any:
        return session.run(None, {"x": self.numpy.full(TENSOR_LENGTH, instruction, "f")})[0]

    def release(self, resource: str, handle: Any) -> None:
        pass

    def close(self) -> None:
        del self.session


class Step(NamedTuple):
    function: str
    verb: str
    resource: str
    slot: int
    size: int


Item = tuple[str, Any]
Slots = dict[int, Item]


class Cycle:
    """Refers to itself, so only the garbage collector releases its item."""

    def __init__(self, client: CApi | Package, item: Item) -> None:
        self.client, self.item, self.itself = client, item, self

    def __del__(self) -> None:
        self.client.release(*self.item)


class Player:
    """Plays caller.steps. Each part has a method, since a run is judged by the names on its stacks."""

    def __init__(self, client: CApi | Package) -> None:
        self.client = client
        self.steps: dict[int, list[Step]] = defaultdict(list)
        for line in Path("caller.steps").read_text().splitlines():
            request, function, verb, resource, slot, size = line.split()
            self.steps[int(request)].append(Step(function, verb, resource, int(slot), int(size)))
        self.request = 0
        self.lock = threading.Lock()
        self.shared: dict[str, Slots] = defaultdict(dict)
        self.local = threading.local()
        self.linked: deque[Item] = deque()
        self.pushed: list[Item] = []

    def play_request(self) -> None:
        with self.lock:
            for step in self.steps.get(self.request, ()):
                getattr(self, step.function)(step)
            self.request += 1

    def early_cache(self, step: Step) -> None:
        self._play(step)

    def midway_cache(self, step: Step) -> None:
        self._play(step)

    def late_cache(self, step: Step) -> None:
        self._play(step)

    def bursty_queue(self, step: Step) -> None:
        self._play(step)

    def item_pool(self, step: Step) -> None:
        self._play(step)

    def singleton(self, step: Step) -> None:
        self._play(step)

    def thread_cache(self, step: Step) -> None:
        self._play(step)

    def swinging_queue(self, step: Step) -> None:
        self._play(step)

    def ramping_queue(self, step: Step) -> None:
        self._play(step)

    def late_burst(self, step: Step) -> None:
        self._play(step)

    def batch(self, step: Step) -> None:
        self._play(step)

    def garbage(self, step: Step) -> None:
        self._play(step)

    def reloader(self, step: Step) -> None:
        self._play(step)

    def several_models(self, step: Step) -> None:
        self._play(step)

    def session_pool(self, step: Step) -> None:
        self._play(step)

    def faulty(self, step: Step) -> None:
        self._play(step)

    def close_thread(self) -> None:
        for item in vars(self.local).pop("slots", {}).values():
            self._release(item)

    def close(self, faulty_too: bool) -> None:
        self.close_thread()
        for function, slots in self.shared.items():
            while slots and (faulty_too or function != "faulty"):
                self._release(slots.popitem()[1])
        for kept in (self.linked, self.pushed):
            while kept and faulty_too:
                self._release(kept.pop())
        if "garbage" in self.shared:
            gc.collect()

    def _play(self, step: Step) -> None:
        own = step.function == "thread_cache"
        slots: Slots = vars(self.local).setdefault("slots", {}) if own else self.shared[step.function]
        if step.verb in ("put", "free") and step.slot in slots:
            self._release(slots.pop(step.slot))
        if step.verb == "run":
            self.client.release("output", self.client.infer(slots[step.slot][1], DO_NOTHING))
        elif step.verb == "fill":
            for slot in range(len(slots), step.slot):
                slots[slot] = self._make(step)
        elif step.verb != "free":
            # These verbs make their item on one line, so a stack does not give away what becomes of it.
            item = self._make(step)
            if step.verb == "put":
                slots[step.slot] = ("cycle", Cycle(self.client, item)) if step.function == "garbage" else item
            elif step.verb == "use":
                self._release(item)
            elif step.verb != "drop":
                (self.linked if step.verb == "link" else self.pushed).append(item)

    def _make(self, step: Step) -> Item:
        if step.resource == "fd":
            return "fd", os.open("model.onnx", os.O_RDONLY)
        if step.resource == "mapping":
            with open("model.onnx", "rb") as file:
                return "mapping", mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        if step.resource == "output":
            return "output", self.client.infer(self.client.session, DO_NOTHING)
        if step.resource == "session":
            return "session", self.client.load(f"model-{step.size}.onnx")
        return step.resource, self.client.make(step.resource, step.size)

    def _release(self, item: Item) -> None:
        resource, held = item
        if resource == "fd":
            os.close(held)
        elif resource == "mapping":
            held.close()
        elif resource != "cycle":
            self.client.release(resource, held)


class Server:
    def __init__(self, arguments: list[str]) -> None:
        client, library, kernel, self.last_workers, self.ending = arguments
        binding, _, held_as = client.partition("-")
        self.client: CApi | Package
        if binding == "package":
            self.client = Package(kernel)
        else:
            self.client = {"ctypes": Ctypes, "cffi": Cffi}[binding](library, kernel, held_as == "integers")
        self.player = Player(self.client)
        self.kernel = ctypes.CDLL(kernel)
        self.workers: dict[int, tuple[threading.Thread, SimpleQueue[int]]] = {}
        self.done: SimpleQueue[None] = SimpleQueue()
        self.stalled = os.pipe()

    def serve(self, requests: int, in_flight: list[Any]) -> None:
        """Finishes the request in flight, and leaves the last of the new ones in its place."""
        for _ in range(requests):
            self.finish(in_flight)
            in_flight.append(self.client.infer(self.client.session, PLAY))
            self.player.play_request()

    def finish(self, in_flight: list[Any]) -> None:
        if in_flight:
            self.client.release("output", in_flight.pop())

    def work(self, orders: SimpleQueue[int]) -> None:
        in_flight: list[Any] = []
        while (order := orders.get()) > 0:
            self.serve(order, in_flight)
            self.done.put(None)
        if order == STALL and self.last_workers == "after-run":
            os.write(self.stalled[1], b"\0")
            threading.Event().wait()
        self.finish(in_flight)
        if order == STALL:
            self.client.infer(self.client.session, self.stalled[1])
        self.player.close_thread()
        self.kernel.close_thread()

    def give(self, number: int, order: int) -> None:
        """Gives a worker an order, and starts it if it is new."""
        if number not in self.workers:
            orders: SimpleQueue[int] = SimpleQueue()
            self.workers[number] = threading.Thread(target=self.work, args=[orders], daemon=True), orders
            self.workers[number][0].start()
        self.workers[number][1].put(order)

    def dismiss(self, number: int, order: int) -> None:
        self.give(number, order)
        thread, _ = self.workers.pop(number)
        if order == END:
            thread.join()
        else:
            os.read(self.stalled[0], 1)

    def serve_rounds(self) -> None:
        in_flight: list[Any] = []
        for line in Path("rounds").read_text().splitlines():
            first, threads, each = map(int, line.split())
            for number in [number for number in self.workers if number < first]:
                self.dismiss(number, END)
            others = range(max(first, 1), first + threads)
            for number in others:
                self.give(number, each)
            if first == 0:
                self.serve(each, in_flight)
            for _ in others:
                self.done.get()
        self.finish(in_flight)
        for number in list(self.workers):
            self.dismiss(number, END if self.last_workers == "ended" else STALL)

    def close(self, faulty_too: bool = True) -> None:
        self.player.close(faulty_too)
        self.client.close()

    def run(self) -> None:
        self.serve_rounds()
        print("served", os.getpid(), flush=True)

        if self.ending == "_exit":
            os._exit(0)
        while self.ending.startswith("SIG"):
            signal.pause()
        if self.ending == "exit-handler":
            atexit.register(self.close)
        elif self.ending == "clean-up" or isinstance(self.client, CApi):
            self.close(faulty_too=self.ending == "clean-up")


def _die(failure: threading.ExceptHookArgs) -> None:
    """The other threads would wait for a failed one for ever."""
    threading.__excepthook__(failure)
    os._exit(2)


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    threading.excepthook = _die
    # A global, so that what it holds is reachable until the interpreter shuts down.
    server = Server(sys.argv[1:])
    server.run()
