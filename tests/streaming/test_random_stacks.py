"""Seeded stacks of every op that streams give the offline model's frames, at any length and for any chunk."""

import math

import numpy as np
import pytest
from support.models import parse
from support.streams import assert_streams, record, streamed

END = 2**62


class Stack:
    """Each layer takes and gives [1, 2, time], or [1, 2, time, 3] if `wide`. `period` is the least chunk."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.wide = seed % 3 == 0
        self.lines, self.weights, self.period = [], {}, 1

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weight(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.array(value, np.int64) if isinstance(value, list) else value
        return f"${name}"

    def op(self, kind, *inputs, **attributes):
        listed = ", ".join(f"{k} = {v}" if not isinstance(v, str) else f'{k} = "{v}"' for k, v in attributes.items())
        self.lines.append(f"v{len(self.lines)} = {kind}{f'<{listed}>' * bool(listed)}({', '.join(inputs)})")
        return f"v{len(self.lines) - 1}"

    def window(self, size, stride, before, after):
        wide = self.wide
        return {
            "kernel_shape": [size, *[3] * wide],
            "strides": [stride, *[1] * wide],
            "pads": [before, *[1] * wide, after, *[1] * wide],
        }

    def conv(self, x, keeps_length=False):
        size, dilation, groups = self.pick(1, 2, 3, 4), self.pick(1, 1, 2, 3), self.pick(1, 2)
        span = (size - 1) * dilation
        before = int(self.rng.integers(span + 1 + (not keeps_length)))
        after = span - before if keeps_length else int(self.rng.integers(span + 2))
        stride = 1 if keeps_length else self.pick(1, 2, 3)
        self.period *= stride
        weight = self.weight((2, 2 // groups, size, *[3] * self.wide))
        window = self.window(size, stride, before, after)
        return self.op(
            "Conv", x, weight, self.weight((2,)), group=groups, dilations=[dilation, *[1] * self.wide], **window
        )

    def transposed(self, x):
        size, stride, dilation, groups = self.pick(1, 2, 3, 5), self.pick(1, 2, 3), self.pick(1, 1, 2), self.pick(1, 2)
        window = self.window(size, stride, *(int(self.rng.integers(size)) for _ in "ab"))
        extra = [int(self.rng.integers(stride)), *[0] * self.wide]
        weight = self.weight((2, 2 // groups, size, *[3] * self.wide))
        dilations = [dilation, *[1] * self.wide]
        return self.op(
            "ConvTranspose",
            x,
            weight,
            self.weight((2,)),
            group=groups,
            output_padding=extra,
            dilations=dilations,
            **window,
        )

    def pool(self, x):
        size, stride = self.pick(2, 3, 4), self.pick(1, 2)
        self.period *= stride
        window = self.window(size, stride, *(int(self.rng.integers(size)) for _ in "ab"))
        kind, more = self.pick(
            ("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}), ("LpPool", {})
        )
        if not any(window["pads"]) and kind != "LpPool":
            more = more or {"ceil_mode": self.pick(0, 1)}
        return self.op(kind, x, **window, **more)

    def pad(self, x):
        mode = self.pick("constant", "constant", "edge", "reflect")
        before, after = (int(n) for n in self.rng.integers(-(mode == "constant"), 4, 2))
        pads = self.weight([0, 0, before, *[0] * self.wide, 0, 0, after, *[0] * self.wide])
        padded = self.op("Pad", x, pads, self.weight(self.pick(0.0, 0.5)), mode=mode)
        readers = (self.conv, self.pool, self.pad, self.activation, self.crop, lambda v: self.crop(self.transposed(v)))
        return self.pick(*readers)(padded)

    def crop(self, x):
        step = self.pick(1, 1, 2)
        self.period *= step
        bounds = ([self.pick(0, 0, 1, 3, 7)], [self.pick(END, -1, -2, -6)], [2], [step])
        return self.op("Slice", x, *map(self.weight, bounds))

    def resize(self, x):
        mode, scale = self.pick("nearest", "linear", "cubic" if self.wide else "linear"), self.pick(2, 3, 4, 0.5)
        scale = 2 if mode == "cubic" and scale < 1 else scale
        self.period *= 1 + (scale < 1)
        scales = self.weight(np.float32([1, 1, scale, *[1] * self.wide]))
        coordinates = self.pick("half_pixel", "asymmetric")
        rounding = self.pick("floor", "ceil", "round_prefer_floor")
        return self.op(
            "Resize", x, "", scales, mode=mode, coordinate_transformation_mode=coordinates, nearest_mode=rounding
        )

    def activation(self, x):
        return self.op(self.pick("Tanh", "Sigmoid", "Softsign"), x)

    def branches(self, x):
        left = self.conv(self.activation(self.conv(x, keeps_length=True)), keeps_length=True)
        return self.op(self.pick("Add", "Mul"), left, self.pick(x, self.conv(x, keeps_length=True)))

    def norm(self, x):
        mean = self.op("ReduceMean", x, self.weight([1]))
        return self.op("Softmax", self.op("Sub", x, mean), axis=1)

    def running_sum(self, x):
        return self.op(
            "Sin", self.op("CumSum", self.op("Tanh", x), self.weight(np.int64(2)), exclusive=self.pick(0, 1))
        )

    def recurrent(self, x):
        kind, gates = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        steps = self.op("Transpose", x, perm=[2, 0, 3, 1] if self.wide else [2, 0, 1])
        batch = 3 if self.wide else 1
        steps = self.op("Reshape", steps, self.weight([0, batch, 2]))
        weights = [np.float32(self.rng.uniform(-0.7, 0.7, (1, 2 * gates, 2))) for _ in "wr"]
        initial = ["", self.weight((1, batch, 2))] if self.pick(0, 1) else []
        y = self.op(kind, steps, *map(self.weight, weights), self.weight((1, 4 * gates)), *initial, hidden_size=2)
        y = self.op("Transpose", y, perm=[1, 3, 0, 2])
        return y if self.wide else self.op("Squeeze", y, self.weight([3]))

    def shuffle(self, x):
        """A sub-pixel upsampling."""
        pair = self.op("Concat", *(self.op("Unsqueeze", v, self.weight([3])) for v in (x, self.activation(x))), axis=3)
        return self.op("Reshape", pair, self.weight([1, 2, -1, *[3] * self.wide]))

    def model(self):
        x = "x"
        layers = [
            "conv",
            "transposed",
            "pool",
            "pad",
            "pad",
            "crop",
            "resize",
            "branches",
            "norm",
            "running_sum",
            "recurrent",
            "shuffle",
        ]
        for _ in range(self.rng.integers(2, 6)):
            x = getattr(self, self.pick(*layers))(x)
        tail = ",3" * self.wide
        text = f"g(float[1,2,t{tail}] x) => (float[1,2,u{tail}] y) {{ {' '.join(self.lines)} y = Identity({x}) }}"
        return parse(text, 19, **self.weights)


def check(seed):
    stack = Stack(seed)
    model = stack.model()
    result = streamed(model, stack.period * stack.pick(1, 1, 2, 5))
    shortest, chunk = record(result)["shortest"], record(result)["inputs"]["x"]["frames"]
    whole_chunks = (math.ceil(shortest / chunk) + 3) * chunk
    assert_streams(model, result, [shortest, shortest + 1, whole_chunks, whole_chunks + 13 + seed % 7])


@pytest.mark.parametrize("seed", range(45))
def test_a_random_stack_gives_the_offline_frames(seed):
    check(seed)
