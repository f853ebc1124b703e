"""The twin, compiled: the same step, rules and features in C. A test holds it to the one in Python."""
