"""Methods that are trained beforehand. Each file has one's loss and its test-time rule."""
