"""The page of `jfsl label`: its table of labels, its pile of photos, its guesses and its server."""
