"""A network as plain C99: the same fusions, one float at a time for the compiler to vectorise."""
