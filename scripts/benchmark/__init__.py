"""Measures what ortprobe costs and what it finds, beside the other leak checkers that are installed.

Run it from a checkout with the test extra installed: `python -m scripts.benchmark`. It prints Markdown.
"""
