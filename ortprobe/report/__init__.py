"""Plain data: what was measured, what was found, and the errors."""
