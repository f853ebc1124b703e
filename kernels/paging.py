"""The size of a cache page, apart from the other layouts because the scheduler imports no torch."""

PAGE_SIZE = 16  # tokens
