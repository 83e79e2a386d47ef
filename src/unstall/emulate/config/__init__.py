"""Turn a workload file and Hydra-style overrides into a checked `Workload`. `compose.compose` is the way in."""
