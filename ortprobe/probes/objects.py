"""Probes of the API's smaller objects: the environment, options, descriptions and values."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ortprobe.api.providers import available_providers
from ortprobe.api.session import fill_options
from ortprobe.api.values import describe, take_string
from ortprobe.inputs import models as embedded
from ortprobe.probes.fixture import Steps, environment, session_keywords, subject
from ortprobe.probes.settings import Settings

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime

_METADATA_TEXTS = ("ProducerName", "GraphName", "GraphDescription", "Domain", "Description")


def probe_environment(ort: Runtime) -> None:
    ort.api.ReleaseEnv(ort.api.CreateEnv(ort.api.ORT_LOGGING_LEVEL_ERROR, "ortprobe"))


def probe_session_options(ort: Runtime, settings: Settings) -> Steps:
    api, keywords = ort.api, session_keywords(settings)
    with environment(ort, settings) as env:

        def step() -> None:
            with ExitStack() as stack:
                options = api.CreateSessionOptions()
                try:
                    fill_options(ort, stack, env, options, keywords)
                    api.SetSessionLogId(options, "a name too long to be stored in place")
                    api.AddFreeDimensionOverrideByName(options, "batch", 1)
                    api.ReleaseSessionOptions(api.CloneSessionOptions(options))
                finally:
                    api.ReleaseSessionOptions(options)

        yield step


def probe_metadata(ort: Runtime, settings: Settings) -> Steps:
    with subject(ort, settings) as model, model.session() as session:

        def step() -> None:
            describe(ort, session.handle, "Input")
            describe(ort, session.handle, "Output")
            available_providers(ort)
            metadata = ort.api.SessionGetModelMetadata(session.handle)
            try:
                _read_metadata(ort, metadata)
            finally:
                ort.api.ReleaseModelMetadata(metadata)

        yield step


def probe_values(ort: Runtime) -> Steps:
    feeds = {
        "texts": ["", "short", "long enough to need a block of its own, and not only ASCII: \u00e9\u4e16"],
        "rows": [[[1, 2]], [[3, 4]]],
        "scores": {"a": 0.25, "b": 0.75},
    }
    with ort.session(embedded.containers(), arena=False, threads=1) as session:

        def step() -> None:
            describe(ort, session.handle, "Input")
            describe(ort, session.handle, "Output")
            session.run(feeds)

        yield step


def _read_metadata(ort: Runtime, metadata: Any) -> None:
    api = ort.api
    allocator = api.GetAllocatorWithDefaultOptions()
    for text in _METADATA_TEXTS:
        take_string(ort, getattr(api, f"ModelMetadataGet{text}"), metadata)
    keys, count = api.ModelMetadataGetCustomMetadataMapKeys(metadata, allocator)
    for index in range(count):
        api.AllocatorFree(
            allocator, api.ModelMetadataLookupCustomMetadataMap(metadata, allocator, keys[index])
        )
        api.AllocatorFree(allocator, keys[index])
    if keys:
        api.AllocatorFree(allocator, keys)
