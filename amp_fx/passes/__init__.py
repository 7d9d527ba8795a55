"""From a traced graph to an explicit one. `lower` runs the passes in order."""
