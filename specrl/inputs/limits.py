"""How large an input file may be. Each limit also holds after decompression."""

MAX_FILE_BYTES = 2**30  # the full ShareGPT dump is about 0.7 GB
MAX_LINES = 20_000_000
MAX_RECORDS = 5_000_000
MAX_RECORD_CHARS = 2**24  # one line, table cell or array item: about four million tokens
MAX_NESTING = 64
MAX_TITLE_LINES = 50  # how far down a table's header may be
