"""The native runtime: the clang of the `ziglang` wheel compiles the CPU family, and a thread pool runs it."""
