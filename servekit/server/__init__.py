"""Starting, watching and stopping TorchServe, and speaking to it."""
