"""The sizes past which onnxfit refuses or declines. docs/limits.md lists them for users."""

MAX_NODES = 1_000_000
MAX_NESTING = 24
MAX_FOLDED_BYTES = 1 << 30
MAX_DRAWN_BYTES = 2 << 30
MAX_PROTOBUF_BYTES = (2 << 30) - 1
# A model with more is read and written weight by weight, and reaches the runtime as a file.
MAX_BYTES_IN_MEMORY = 64 << 20
MAX_SPLIT_PARTS = 1024
MAX_CHUNK_FRAMES = 1 << 22  # of any tensor, in one call of a streamed model
MAX_FRAME_SIDE = 16_384

# What one call may take in the child process. A run gets more in proportion to its estimated work and memory.
LOAD_SECONDS = 600
RUN_SECONDS = 20
SLOWEST_MULTIPLY_ADDS_PER_SECOND = 10**8
GIVEN_DATA_SECONDS = 600
MEASURE_SECONDS = 1800
COMPILE_SECONDS = 1800
RUN_BYTES = 2 << 30

# Past these, only --profile times a model, since that takes long or much memory.
MAX_TIMED_MULTIPLY_ADDS = 10**11
MAX_TIMED_BYTES = 1 << 30

# What the verifier spends on parts that a run of the whole model does not show.
MAX_FORCED_BRANCHES = 16
