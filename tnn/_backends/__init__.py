"""Backends run plans: on NumPy, or on an OpenCL device."""
