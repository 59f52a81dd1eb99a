"""Reads a network's table, from Lua or from Python, into plain data."""
