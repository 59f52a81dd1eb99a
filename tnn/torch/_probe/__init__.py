"""One real step of a loop: the operators that it runs, and what it changes in Python."""
