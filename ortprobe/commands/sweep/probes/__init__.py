"""The probes of `ortprobe sweep`. `plan.py` lists them."""
