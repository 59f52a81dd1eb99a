"""What allocates memory, builds kernels and launches them. `selection.py` has the table of runtimes."""
