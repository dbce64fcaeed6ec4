"""Methods that look at all of an episode's queries together."""
