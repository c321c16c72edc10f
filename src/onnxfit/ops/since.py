"""The first opset in which each of these holds."""

BROADCASTING_VARIADICS = 8  # Max, Min, Sum and Mean
COMPRESS = 9
MOD = 10
SLICE_INPUTS = 10  # the bounds were attributes, and there were no steps
BRANCHES_OF_ANY_SHAPE = 11
CLIP_INPUTS = 11
GEMM_WITHOUT_BIAS = 11
LOOP_WITHOUT_STATE = 11
PAD_INPUTS = 11
RESIZE_MODES = 11  # with them came the inputs `roi` and `sizes`
INTEGER_MIN_MAX = 12
AXES_INPUT = 13  # of Squeeze, Unsqueeze and ReduceSum
RESIZE_WITHOUT_REGION = 13
SOFTMAX_ON_ONE_AXIS = 13  # it worked on all the axes from `axis` on
SPLIT_INPUT = 13
REDUCE_AXES_INPUT = 18  # of the other Reduce ops
DILATED_AVERAGE_POOL = 19  # ONNX Runtime has another kernel from here on
POOL_DROPS_OUTSIDE_WINDOW = 22  # with ceil_mode, the one that starts in the padding
