"""Shows what TNN made of a table: as text, as pictures and as a profile."""
