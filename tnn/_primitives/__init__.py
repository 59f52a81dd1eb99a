"""The primitives that every layer is written in, and their derivatives."""
