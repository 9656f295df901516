"""The set-up that probes of a model share: its file, the provider, the options and the inputs."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortprobe.api.errors import must_fail as must_fail
from ortprobe.api.errors import plain_message
from ortprobe.api.lifetime import hold_environment
from ortprobe.api.providers import hold_plugin, provider_key
from ortprobe.api.session import Keywords, Session, providers_in_use
from ortprobe.errors import InconclusiveError, OrtError, UsageError
from ortprobe.inputs import models as embedded
from ortprobe.inputs.candidates import with_values
from ortprobe.probes.settings import INPUTS_REMEDY, Settings
from ortprobe.system.temporary import needing_room

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ortprobe.runtime import Runtime

Steps = Iterator[Callable[[], object]]  # a probe sets up, yields its step, and tears down


class InputsError(UsageError):
    """The user's model does not run on its inputs. That leaves one probe in doubt, and stops no other."""


class Subject:
    """The model that a probe works on: the user's, or an embedded one."""

    def __init__(self, ort: Runtime, settings: Settings, path: Path) -> None:
        self.path = path
        self._ort, self._settings = ort, settings
        self._has_run = False
        self.keywords = session_keywords(settings)

    def session(self, model: bytes | None = None, **changes: Unpack[Keywords]) -> Session:
        return Session(self._ort, self.path if model is None else model, **(self.keywords | changes))

    def feeds(self, session: Session) -> dict[str, Any]:
        settings = self._settings
        return with_values(session.example_inputs(settings.dims, settings.inputs), settings.values)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turns the failure of the very first run into an `InputsError`. Later ones are not the inputs'."""
        try:
            yield
        except OrtError as error:
            if self._has_run or not self._settings.models:
                raise
            file = self._settings.inputs
            inputs = f"the inputs in {file}" if file else "generated inputs"
            raise InputsError(
                f"model {self.path} does not run on {inputs}: {plain_message(error)}", INPUTS_REMEDY
            ) from None
        self._has_run = True

    def run(self, session: Session, feeds: dict[str, Any]) -> None:
        with self.running():
            session.run(feeds)

    def check_provider(self) -> None:
        """Raises if the provider takes no node. It would be called clean without having done anything."""
        name, plugin = self._settings.provider, self._settings.provider_library
        if plugin is None and provider_key(name or "cpu") == "cpu":
            return
        used = providers_in_use(
            self._ort, self.path, self.keywords, lambda session: self.run(session, self.feeds(session))
        )
        if all(provider_key(provider) == "cpu" for provider in used):
            model = f"model {self.path}" if self._settings.models else "the embedded model"
            raise InconclusiveError(
                f"provider {name or plugin} took no node of {model}, which fell back to the CPU; "
                "check its options and device, and that it supports the model's operators"
            )


def session_keywords(settings: Settings) -> Keywords:
    """The keywords of `ort.session` that the settings ask for."""
    # Two threads exercise the pool, and probes run side by side, so more would only compete.
    return Keywords(
        threads=2,
        config={"session.intra_op.allow_spinning": 0},
        provider=settings.provider,
        provider_library=settings.provider_library,
        provider_options=settings.provider_options,
        custom_ops=settings.custom_ops if settings.models else (),
    )


@contextmanager
def environment(ort: Runtime, settings: Settings | None = None) -> Iterator[Any]:
    """Keeps the `OrtEnv`, and a plug-in provider, from one step to the next, as programs do."""
    with ExitStack() as stack:
        env = hold_environment(ort, stack)
        if settings and settings.provider_library:
            hold_plugin(ort, stack, settings.provider_library, settings.provider)
        yield env


@contextmanager
def subject(ort: Runtime, settings: Settings, *, external_weights: bool = False) -> Iterator[Subject]:
    """Gives the probe's model, with the environment held and the provider checked."""
    with environment(ort, settings), ExitStack() as stack:
        if settings.models:
            path = settings.models[0]
        else:
            with needing_room():
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ortprobe-"))
                path = embedded.write_dense(Path(folder), external=external_weights)
        model = Subject(ort, settings, path)
        model.check_provider()
        yield model
