"""Reads a process's memory: its pages, its malloc, its threads, and the pointers in it."""
