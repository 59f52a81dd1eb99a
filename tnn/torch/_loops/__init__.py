"""`fuse_loops`: a model's own `for` loops, handed to what `fuse` uses."""
