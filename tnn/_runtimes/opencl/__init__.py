"""The OpenCL runtime. Surveying the devices imports no pyopencl, and loads no driver into the process."""
