"""Reads the recurrent nodes of an ONNX model."""
