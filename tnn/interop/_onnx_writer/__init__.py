"""Turns a network's primitives into an ONNX graph. Importing its modules imports onnx."""
