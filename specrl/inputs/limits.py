"""How large an input file may be. Each limit also holds after decompression."""

MAX_FILE_BYTES = 2**31  # the full ShareGPT dump is about 0.7 GB, and a week of Azure's trace a little over 1
MAX_RECORDS = 5_000_000
MAX_TEXT_CHARS = 2**24  # one prompt or message: about four million tokens
MAX_TITLE_LINES = 50  # how far down a table's header may be
KEPT_ROWS = 200_000  # the earliest of a trace that has more than MAX_RECORDS
