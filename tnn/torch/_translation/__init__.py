"""From a probed step to a network of one layer."""
