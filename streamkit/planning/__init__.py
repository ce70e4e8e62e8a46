"""Predicts how a pipeline would run on a device, with the real scheduler in virtual time."""

from streamkit.planning._calibrate import calibrate
from streamkit.planning._plan import Plan, plan

__all__ = ["Plan", "calibrate", "plan"]
