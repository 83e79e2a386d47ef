"""The parts of capture that run outside the measured processes: the launcher and the resource monitor."""
