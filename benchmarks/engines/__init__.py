"""One module for each engine, imported only in that engine's own process.

`train(work, gpu)` returns a function that takes one full step (forward from the carried state, backward, clip, SGD)
and returns the summed loss. `infer(work, gpu)` returns one that runs a chunk from the carried state and returns its
outputs. Both take their inputs from NumPy arrays and wait for the device, and come with a description of the engine.
"""
