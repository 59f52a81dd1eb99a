"""From a plan to kernels and their launches. It writes OpenCL C, and knows no runtime."""
