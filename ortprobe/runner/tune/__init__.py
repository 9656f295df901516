"""`tune`: one mix of shapes under each setting, each in a process of its own."""
