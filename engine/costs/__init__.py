"""What a step costs: the model, its online fit, profiling, and simulated hardware."""
