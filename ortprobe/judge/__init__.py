"""Snapshots to findings. Pure: nothing here touches a process or a runtime."""
