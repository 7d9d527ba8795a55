"""All that loads Dynamo. Nothing outside this folder imports it until a graph is asked for."""
