"""Small servers whose truth is known, and how well a leak checker judges them.

A seed gives a `scenario`. Its `traffic` says which threads serve the requests, and its parts' `behaviour` is
a list of steps. `launch` has one of `programs/` play them. `truth` says what the steps amount to, `judge`
compares a report with that, and `section` adds it up. `__main__` has the commands.
"""
