"""The sizes past which onnxfit refuses or declines. docs/limits.md lists them for users."""

MAX_NODES = 1_000_000
MAX_NESTING = 24
MAX_FOLDED_BYTES = 1 << 30
MAX_DRAWN_BYTES = 2 << 30
MAX_PROTOBUF_BYTES = (2 << 30) - 1
MAX_SPLIT_PARTS = 1024
