"""The built-in probes. Each is written as a probe in a user's script is."""

from ortprobe.probes.selection import BuiltIn, Planned, catalogue, plan
from ortprobe.probes.settings import Settings
from ortprobe.probes.validation import validate

__all__ = ["BuiltIn", "Planned", "Settings", "catalogue", "plan", "validate"]
