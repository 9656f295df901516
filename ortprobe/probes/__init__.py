"""The built-in probes. Each is written as a probe in a user's script is."""

from ortprobe.probes.catalog import BuiltIn, Planned, catalogue, plan
from ortprobe.probes.preflight import validate
from ortprobe.probes.settings import Settings

__all__ = ["BuiltIn", "Planned", "Settings", "catalogue", "plan", "validate"]
