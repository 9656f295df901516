"""Which findings fail: `fail_on`, suppressions and baselines."""
