"""torch_xla's replicas and loaders."""
