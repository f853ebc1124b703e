"""Loading models and running them over a paged cache."""
