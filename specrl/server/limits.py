"""How much one request may ask of the server."""

MAX_BODY_BYTES = 4 * 2**20
MAX_CHARS_PER_TOKEN = 32  # of the context; a longer prompt is refused without being tokenized
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_N = 16
MAX_SEQUENCES = 128  # prompts times n
MAX_STOPS = 16
MAX_STOP_CHARS = 256
MAX_STOP_TOKENS = 1024
MAX_ALTERNATIVES = 20
BODY_SECONDS = 60.0  # to send a request's body
READER_SECONDS = 60.0  # that an answer's reader may take nothing before it is dropped
