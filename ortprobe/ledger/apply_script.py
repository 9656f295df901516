"""The settings of --apply in the `onnxruntime` package. native/apply/calls.c does the same in the C API.

ortprobe never imports this. The tracer runs its text in the program's interpreter, which may be as old as
3.7, while the package is being imported. applying.py adds the call of `install`.
"""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import weakref
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

# Where each of the native session's methods takes its run options, counting `self`.
RUNS = {"run": 3, "run_with_ort_values": 3, "run_with_iobinding": 2, "run_with_ortvaluevector": 1}
# ORT says these before it has run anything: of a session with no such arena, and of one with no pool.
NO_ARENA, NO_POOL = "arena based allocator", "thread pool"
# A smaller model is not worth a descriptor.
SMALLEST_MODEL = 1 << 20


def replace(owner: Any, name: str, function: Any) -> None:
    """Puts a function in place of a method, if there is one. It gets that method as its first argument."""
    plain = getattr(owner, name, None)
    if plain:
        setattr(owner, name, wraps(plain)(lambda *args, **keywords: function(plain, *args, **keywords)))


def entry_of(read: Any, key: str) -> str:
    try:
        return str(read(key))
    except RuntimeError:
        return ""


class Sessions:
    """Makes each session with the settings, and without them if that fails."""

    def __init__(self, package: Any, settings: list[Any], tracer: Any) -> None:
        self.package, self.settings, self.tracer = package, settings, tracer
        self.shared_allocator: str | None = None
        for name in ("create_and_register_allocator", "create_and_register_allocator_v2"):
            replace(package, name, self.register)

    def register(self, plain: Any, *args: Any, **keywords: Any) -> None:
        """Before 1.23, ORT refuses a second allocator, and Python cannot take ours back."""
        had_ours, self.shared_allocator = self.shared_allocator == "ours", "theirs"
        try:
            plain(*args, **keywords)
        except RuntimeError as error:
            if not (had_ours and "already been registered" in str(error)):
                raise

    def change(self, setting: Any, options: Any, providers: dict[str, Any], undo: ExitStack) -> bool:
        """Makes one setting, unless it does not fit. An entry of the program's own stays."""
        if int(self.package.__version__.split(".")[1]) < setting.since:
            return False
        if setting.provider_option:
            provider, key, value = setting.provider_option
            return provider in providers and bool(providers[provider].setdefault(key, value) == value)
        names = {"onnxruntime": self.package, "options": options}
        if setting.start:
            if self.shared_allocator == "theirs" or not options.enable_cpu_mem_arena:
                return False
            if not self.shared_allocator:
                exec(setting.start, names)
                self.shared_allocator = "ours"
        if setting.entry:
            key, value = setting.entry
            if not entry_of(options.get_session_config_entry, key):
                options.add_session_config_entry(key, value)
                undo.callback(options.add_session_config_entry, key, "")
            if options.get_session_config_entry(key) != value:
                return False
        exec(setting.assignments, names)
        return True

    def create(self, plain: Any, session: Any, providers: Any, provider_options: Any, *rest: Any) -> None:
        theirs, made = session._sess_options, []
        options = theirs or self.package.SessionOptions()
        with suppress(Exception), attributes_restored(options), ExitStack() as undo:
            chosen = by_provider(providers, provider_options)
            tried = [each for each in self.settings if self.change(each, options, chosen, undo)]
            if tried:
                session._sess_options = options
                if any(each.provider_option for each in tried):
                    plain(session, list(chosen), list(chosen.values()), *rest)
                else:
                    plain(session, providers, provider_options, *rest)
                made = tried
                undo.pop_all()  # ORT warns of every entry that is overwritten
        if not made:
            session._sess_options = theirs
            plain(session, providers, provider_options, *rest)
        for each in self.settings:
            (self.tracer.changed if each in made else self.tracer.skipped)(each.number)


@contextmanager
def attributes_restored(options: Any) -> Any:
    members = vars(type(options)).items()
    before = {name: getattr(options, name) for name, member in members if getattr(member, "fset", None)}
    try:
        yield
    finally:
        for name, value in before.items():
            if getattr(options, name) != value:
                setattr(options, name, value)


def by_provider(providers: Any, options: Any) -> dict[str, Any]:
    """A copy of each provider's options, from either of the forms that a session takes them in."""
    pairs: list[Any] = [(each, {}) if isinstance(each, str) else each for each in providers or ()]
    return {name: dict(options[index] if options else own) for index, (name, own) in enumerate(pairs)}


def keep_bytes_in_file(setting: Any, tracer: Any, plain: Any, session: Any, *args: Any) -> None:
    """The package keeps a model's bytes because `set_providers` makes the session anew."""
    file = getattr(session, "_ortprobe_model", None)
    if file:
        session._model_bytes = os.pread(file.fileno(), file.tell(), 0)
    plain(session, *args)
    if len(session._model_bytes or b"") < SMALLEST_MODEL:
        return
    try:
        if not file:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(session, file.close)
            file.write(session._model_bytes)
            file.flush()
        session._ortprobe_model, session._model_bytes = file, None
        tracer.changed(setting.number)
    except OSError:
        tracer.skipped(setting.number)


class SessionEnd:
    """As a session's last attribute, it goes just after the native session has."""

    def __init__(self, call: Any) -> None:
        self.call = call

    def __del__(self) -> None:
        self.call()


class Runs:
    """Runs with the settings, and without them where ORT refuses.

    Run options cannot be copied, and one object may serve sessions with and without an arena. So each has a
    twin with the settings, which gets every change that the program makes, a request to terminate included.
    """

    def __init__(self, package: Any, settings: list[Any], tracer: Any) -> None:
        self.package, self.settings, self.tracer = package, settings, tracer
        self.twins: Any = weakref.WeakKeyDictionary()
        self.refusing: Any = weakref.WeakSet()
        self.add_entry = package.RunOptions.add_run_config_entry
        self.defaults = self.new_options() if settings else None
        native = package.capi._pybind_state.InferenceSession
        for name, position in RUNS.items():
            replace(native, name, partial(self.run, position))
        replace(native, "run_async", self.run_async)
        for name in ("__setattr__", "add_run_config_entry", "add_active_adapter") if settings else ():
            replace(package.RunOptions, name, self.change_both)

    def new_options(self) -> Any:
        options = self.package.RunOptions()
        for each in self.settings:
            self.add_entry(options, *each.entry)
        return options

    def twin(self, theirs: Any) -> Any:
        """None if the program asks for the setting itself."""
        if not (self.settings and isinstance(theirs, self.package.RunOptions)):
            return self.defaults if theirs is None else None
        if theirs not in self.twins:
            self.twins.setdefault(theirs, self.new_options())
        is_needless = any(entry_of(theirs.get_run_config_entry, each.entry[0]) for each in self.settings)
        return None if is_needless else self.twins[theirs]

    def change_both(self, plain: Any, theirs: Any, *args: Any) -> None:
        plain(theirs, *args)
        twin = self.twin(theirs)
        if twin:
            plain(twin, *args)

    def count(self, is_changed: bool, began: int) -> None:
        for each in self.settings:
            (self.tracer.changed if is_changed else self.tracer.skipped)(each.number)
        self.tracer.after_run(began)

    def run(self, at: int, plain: Any, *args: Any) -> Any:
        began = self.tracer.before_run()
        ours = None if args[0] in self.refusing else self.twin(args[at])
        try:
            if ours:
                try:
                    return plain(*args[:at], ours, *args[at + 1 :])
                except Exception as error:
                    if NO_ARENA not in str(error):
                        raise
                ours = None
                self.refusing.add(args[0])
            return plain(*args)
        finally:
            self.count(bool(ours), began)

    def run_async(
        self, plain: Any, session: Any, names: Any, feeds: Any, callback: Any, data: Any, theirs: Any
    ) -> None:
        """A run that ORT's pool cannot take, or not with the settings, is made as an ordinary one."""

        def run_now(session: Any) -> None:
            outputs, error = [], ""
            try:
                outputs = session.run(names, feeds, theirs)
            except Exception as raised:
                error = str(raised)
            callback(outputs, data, error)

        def done(outputs: Any, _: Any, error: str) -> None:
            self.count(bool(ours) and NO_ARENA not in error, began)
            if ours and NO_ARENA in error:
                run_now(weak())
            else:
                callback(outputs, data, error)

        weak = weakref.ref(session)  # the pool's thread drops `done`, and must not end its own session
        began, ours = self.tracer.before_run(), self.twin(theirs)
        try:
            plain(session, names, feeds, done, data, ours or theirs)
        except Exception as error:
            self.tracer.after_run(began)
            if NO_POOL not in str(error):
                raise
            threading.Thread(target=run_now, args=[session]).start()


class AfterImport:
    """A finder that calls `then` with a module once that has been run, before its importer gets it."""

    def __init__(self, name: str, then: Any) -> None:
        self.name, self.then = name, then

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self.name:
            return None
        self.name = ""
        spec: Any = find_spec(name)
        self.loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: Any) -> Any:
        return self.loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.then(module)


def install(functions: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    """`functions` are those of native/apply/python.c, and `rows` the settings."""
    tracer = SimpleNamespace(**functions)

    def of_kind(kind: str) -> list[Any]:
        return [SimpleNamespace(**row) for row in rows if row["kind"] == kind]

    def note_load(plain: Any, session: Any, *args: Any) -> None:
        plain(session, *args)
        tracer.after_load()
        if of_kind("trim"):
            session._ortprobe_end = SessionEnd(tracer.trim)

    def change_classes(module: Any) -> None:
        package = sys.modules["onnxruntime"]
        Runs(package, of_kind("run"), tracer)
        makers: list[Any] = [Sessions(package, of_kind("session"), tracer).create]
        makers += [partial(keep_bytes_in_file, each, tracer) for each in of_kind("model-bytes")]
        for maker in (*makers, note_load):
            replace(module.InferenceSession, "_create_inference_session", maker)

    sys.meta_path.insert(0, AfterImport("onnxruntime.capi.onnxruntime_inference_collection", change_classes))
