"""General helpers that know nothing of policies or graphs."""
