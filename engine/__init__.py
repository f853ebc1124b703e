"""The speculative-decoding engine and the controllers that steer it."""
