"""Every type of handle is found when it is leaked, and only then."""

import pytest
from cases import handles
from cases.workspace import ERAS
from support import cli, downloads

import ortprobe
from ortprobe import contract

# Created by a build with that provider alone. A CPU build refuses, which is checked below.
PROVIDER_OPTIONS = {
    "OrtCANNProviderOptions": "CreateCANNProviderOptions",
    "OrtCUDAProviderOptionsV2": "CreateCUDAProviderOptions",
    "OrtDnnlProviderOptions": "CreateDnnlProviderOptions",
    "OrtROCMProviderOptions": "CreateROCMProviderOptions",
    "OrtTensorRTProviderOptionsV2": "CreateTensorRTProviderOptions",
}
UNTESTED = {
    "OrtMapTypeInfo": "no function hands out an owned one",
    "OrtSequenceTypeInfo": "no function hands out an owned one",
    "OrtKernelImpl": "needs the kernel info of a control-flow node that a plug-in provider has claimed",
    "OrtSyncStream": "needs a provider with a device that has streams",
    "OrtExternalResourceImporter": "needs a provider that imports Direct3D or Vulkan resources",
    "OrtExternalMemoryHandle": "needs such an importer",
    "OrtExternalSemaphoreHandle": "needs such an importer",
}
TESTED_BELOW = {"allocator-block", "OrtAvailableProviders"}


def test_every_type_has_a_test_or_a_reason():
    listed = [*handles.CREATORS, *PROVIDER_OPTIONS, *UNTESTED, *TESTED_BELOW]
    assert sorted(listed) == sorted(contract.release_functions())


@pytest.mark.parametrize("resource", handles.CREATORS)
def test_a_leak_is_found(ort, resource):
    handles.assert_leak_is_found(ort, resource)


@pytest.mark.parametrize("resource", handles.CREATORS)
def test_a_release_is_seen(ort, resource):
    handles.assert_release_is_seen(ort, resource)


@pytest.mark.parametrize("resource", PROVIDER_OPTIONS)
def test_a_refused_creation_counts_for_nothing(ort, resource):
    with ort.track() as tracker, pytest.raises(ortprobe.OrtError):
        getattr(ort.api, PROVIDER_OPTIONS[resource])()
    assert resource not in tracker.counts()
    tracker.report.assert_clean()


def test_the_list_of_providers(ort):
    with ort.track() as tracker:
        providers, count = ort.api.GetAvailableProviders()
        assert tracker.outstanding() == {"OrtAvailableProviders": 1}
        assert not ort.raw.ReleaseAvailableProviders(providers, count)
    tracker.report.assert_clean()


def test_an_allocators_block(ort):
    allocator = ort.api.GetAllocatorWithDefaultOptions()
    with ort.track() as tracker:
        block = ort.api.AllocatorAlloc(allocator, 100)
        assert tracker.outstanding() == {"allocator-block": 1}
        ort.api.AllocatorFree(allocator, block)
    assert tracker.counts()["allocator-block"].created == 1
    tracker.report.assert_clean()


ON_ANOTHER_BUILD = """
import sys, ortprobe
from cases import handles
ort = ortprobe.load(sys.argv[1])
for resource, (function, _) in handles.CREATORS.items():
    if ort.has(function) and (resource != "OrtEpDevice" or ort.has("CreateHardwareDevice")):
        handles.assert_leak_is_found(ort, resource)
        handles.assert_release_is_seen(ort, resource)
        print(resource)
"""


@pytest.mark.downloads
@pytest.mark.parametrize(("version", "types"), list(zip(ERAS, (19, 19, 20, 27, 36), strict=True)))
def test_every_type_that_an_older_build_has(version, types):
    assert len(cli.run_python(ON_ANOTHER_BUILD, downloads.runtime(version)).split()) == types
