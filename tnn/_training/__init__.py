"""The one training loop, with its settings and its run folder. `lm.train` and `tnn.fit` each bring it a `Task`."""
