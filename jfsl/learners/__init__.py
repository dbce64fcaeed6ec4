"""One file per method, and the runner that batches episodes."""
