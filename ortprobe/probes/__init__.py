"""Probes: the built-in ones, which are written as a user's are, and what runs any probe in a child."""

from ortprobe.probes.catalog import catalogue, plan
from ortprobe.probes.settings import Settings, validate

__all__ = ["Settings", "catalogue", "plan", "validate"]
