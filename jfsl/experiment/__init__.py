"""Turns a config into plans for trainings and sweeps, and runs them."""

from jfsl.experiment.stages import dry_run, run

__all__ = ["dry_run", "run"]
