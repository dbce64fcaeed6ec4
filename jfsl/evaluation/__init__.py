"""Plans a sweep, runs its cells and records their results."""
