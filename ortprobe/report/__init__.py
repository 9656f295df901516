"""Reports: their data and JSON, the policy that says which findings fail, and last their words."""

# Gives findings and reports their `str`.
from ortprobe.report import outcome as outcome
