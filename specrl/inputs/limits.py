"""How large an input file may be. Each limit also holds after decompression."""

MAX_FILE_BYTES = 2**30  # the full ShareGPT dump is about 0.7 GB
MAX_RECORDS = 5_000_000
MAX_TEXT_CHARS = 2**24  # one prompt or message: about four million tokens
MAX_TITLE_LINES = 50  # how far down a table's header may be
HEAD_ROWS = 200_000  # read of a trace that is past the limits
HEAD_BYTES = 2**26
