"""Reads PyTorch's modules, state dicts, checkpoints and safetensors files, without importing PyTorch."""
