"""From a captured graph to an explicit one: regions, then plan, then rewrite."""
