"""Size limits of one request. The server rejects a request that exceeds them, so the clients split large calls."""

MAX_MESSAGE_BYTES = 32 << 20
MAX_ROWS_PER_REQUEST = 16_384
MAX_CONFLICTS_PER_ROW = 100
MAX_CONFLICTS_PER_REQUEST = 1 << 17
MAX_ID_BYTES = 1024
MAX_SOURCE_NAME_BYTES = 256
MAX_SOURCES_PER_ASSESSMENT = 1000
