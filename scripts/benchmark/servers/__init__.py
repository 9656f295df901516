"""Small servers whose truth is known, and how well a leak checker judges them.

A seed gives a `scenario`, whose `behaviour` is a list of steps. `launch` has one of `programs/` play the
steps. `truth` says what the steps amount to, `judge` compares a report with that, and `section` adds it up.
"""
