"""`specrl plan`: how many GPUs a load needs, for each way to serve a model."""
