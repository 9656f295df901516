"""Probes of a session's life: each step creates one and releases it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ortprobe.api.errors import ModelError
from ortprobe.errors import UnsupportedError
from ortprobe.inputs import models as embedded
from ortprobe.probes.fixture import Steps, environment, must_fail, subject
from ortprobe.probes.settings import Settings

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime


def probe_session(ort: Runtime, settings: Settings) -> Steps:
    with subject(ort, settings) as model:
        yield lambda: model.session().close()


def probe_session_from_memory(ort: Runtime, settings: Settings) -> Steps:
    with subject(ort, settings) as model:
        data = model.path.read_bytes()
        config = {
            **(model.keywords["config"] or {}),
            "session.model_external_initializers_file_folder_path": model.path.absolute().parent,
        }

        def step() -> None:
            try:
                model.session(data, config=config).close()
            except ModelError as error:
                model.session().close()  # if the file is at fault too, this error is the one that names it
                raise UnsupportedError(f"{model.path} loads only from its file: {error.problem}") from None

        yield step


def probe_session_and_run(ort: Runtime, settings: Settings) -> Steps:
    """Repeats a session's first run, in which kernels and providers set things up."""
    with subject(ort, settings) as model:
        feeds: dict[str, Any] = {}

        def step() -> None:
            with model.session(arena=False) as session:
                if not feeds:
                    feeds.update(model.feeds(session))
                model.run(session, feeds)

        yield step


def probe_failed_creation(ort: Runtime) -> Steps:
    good = embedded.one_node("Relu", "")
    models: dict[str, str | bytes] = {
        "a missing file": "/dev/null/missing.onnx",
        "a truncated model": good[: len(good) // 2],
        "an unknown operator": embedded.one_node("NoSuchOperator", ""),
    }

    def step() -> None:
        for fault, model in models.items():
            with must_fail(f"loading {fault}"):
                ort.session(model, threads=2).close()

    with environment(ort):
        yield step


def probe_external_weights(ort: Runtime, settings: Settings) -> Steps:
    with subject(ort, settings, external_weights=True) as model:

        def step() -> None:
            with model.session() as session:
                model.run(session, model.feeds(session))

        yield step


def probe_overlapping_sessions(ort: Runtime, settings: Settings) -> Steps:
    with subject(ort, settings) as model, model.session():
        yield lambda: model.session().close()
