"""A leak beside its fix. The first probe fails and the second is clean.

ortprobe run scripts/examples/leak_and_fix.py
"""

from ortprobe import Runtime


def probe_leaky(ort: Runtime) -> None:
    options = ort.api.CreateSessionOptions()
    domain = ort.api.CreateCustomOpDomain("my.ops")
    ort.api.AddCustomOpDomain(options, domain)
    ort.api.ReleaseSessionOptions(options)  # the options never owned the domain


def probe_fixed(ort: Runtime) -> None:
    options = ort.api.CreateSessionOptions()
    domain = ort.api.CreateCustomOpDomain("my.ops")
    ort.api.AddCustomOpDomain(options, domain)
    ort.api.ReleaseSessionOptions(options)
    ort.api.ReleaseCustomOpDomain(domain)
