"""Child processes: probes, and watched programs."""
