"""What a run is made of: nodes, the channels between them, and the graph that holds both."""
