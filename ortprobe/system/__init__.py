"""All that knows Linux: ELF files and symbols, process memory, child processes, and files."""
