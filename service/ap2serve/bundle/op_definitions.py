"""The ops of the domain `ai.ap2`, defined as ONNX functions. docs/bundles.md describes them.

The bodies keep to operators that the CUDA provider implements. It has no shifts or XOR, so the hash
is made of unsigned multiplication, addition and division.
"""

from onnx import FunctionProto, NodeProto, parser

from ap2serve.bundle.custom_op import CustomOp, Layout
from ap2serve.bundle.readout_definitions import READOUTS

DOMAIN = "ai.ap2"
DOMAIN_VERSION = 1
OPSET = 20

# For a Gaussian (gap, spread): the chance that it is positive, how far its positive part's mean lies
# above max(gap, 0), and the last term of (19). Written in t = |a|, nothing large is ever subtracted.
# Past 6 standard deviations all three are constant in float32.
_RECTIFY = """
    half = Constant <value_float = 0.5> ()
    tiny = Constant <value_float = 1e-18> ()
    lowest = Constant <value_float = -6.0> ()
    highest = Constant <value_float = 6.0> ()
    root_half = Constant <value_float = 0.70710678> ()
    log_peak = Constant <value_float = -0.91893853> ()
    floored = Relu (spread)
    std = Sqrt (floored)
    divisor = Max (std, tiny)
    ratio = Div (gap, divisor)
    a = Clip (ratio, lowest, highest)
    t = Abs (a)
    z = Mul (a, root_half)
    erf = Erf (z)
    half_erf = Mul (erf, half)
    positive = Add (half, half_erf)
    half_width = Abs (half_erf)
    tail = Sub (half, half_width)
    z_squared = Mul (z, z)
    log_density = Sub (log_peak, z_squared)
    density = Exp (log_density)
    t_tail = Mul (t, tail)
    rounded_g = Sub (density, t_tail)
    g = Relu (rounded_g)
    lift = Mul (std, g)
    t_plus_g = Add (t, g)
    shrink = Mul (g, t_plus_g)
"""

# For each element of x: which row it is in (two 32-bit words, from the key and the site), and where.
_COUNTERS = """
    zero = Constant <value_int = 0> ()
    step = Constant <value_int = 1> ()
    second_axis = Constant <value_ints = [1]> ()
    shape = Shape (x)
    row_shape = Shape <start = 1> (x)
    row_length = ReduceProd <keepdims = 0> (row_shape)
    signed_index = Range (zero, row_length, step)
    index = Cast <to = 12> (signed_index)
    site_value = Constant <value_int: int = @site> ()
    site_word = Cast <to = 13> (site_value)
    key_column = Unsqueeze (keys, second_axis)
    key = Cast <to = 13> (key_column)
    key_stride = Constant <value = uint64 {11400714819323198485}> ()
    site_stride = Constant <value = uint64 {13787848793156543929}> ()
    word = Constant <value = uint64 {4294967296}> ()
    key_term = Mul (key, key_stride)
    key_0 = Add (key_term, site_stride)
    site_term = Mul (site_word, site_stride)
    key_and_site = Add (key_0, site_term)
    half_word = Constant <value = uint32 {65536}> ()
    byte = Constant <value = uint32 {256}> ()
    index_stride = Constant <value = uint32 {2654435769}> ()
"""


def _rounds(name: str, half_word: str, addends: list[str]) -> str:
    """From `name_0` to `name_n`: fold the high half into the low half, square, and add."""
    return "".join(
        f"""
        {name}_high_{n} = Div ({name}_{n}, {half_word})
        {name}_folded_{n} = Add ({name}_{n}, {name}_high_{n})
        {name}_squared_{n} = Mul ({name}_folded_{n}, {name}_folded_{n})
        {name}_{n + 1} = Add ({name}_squared_{n}, {addend})
        """
        for n, addend in enumerate(addends)
    )


_STREAM = f"""
    {_COUNTERS}
    {_rounds("key", "word", ["key_and_site", "key_0", "key_and_site", "key_0"])}
    key_top = Div (key_4, word)
    offset = Cast <to = 12> (key_top)
    key_mixed = Add (key_4, key_top)
    salt = Cast <to = 12> (key_mixed)
"""


def _draw(name: str, counter: str) -> str:
    """A whole number below 2²⁴, as a float, for each row and counter."""
    return f"""
        {name}_spread = Mul ({counter}, index_stride)
        {name}_0 = Add ({name}_spread, offset)
        {name}_salted = Add ({name}_0, salt)
        {_rounds(name, "half_word", [f"{name}_salted", f"{name}_0", f"{name}_salted"])}
        {name}_top = Div ({name}_3, byte)
        {name} = Cast <to = 1> ({name}_top)
    """


_SLICE_BOUNDS = """
    first = Constant <value_ints = [0]> ()
    second = Constant <value_ints = [1]> ()
    before_last = Constant <value_ints = [-1]> ()
    end = Constant <value_ints = [9223372036854775807]> ()
    two = Constant <value_ints = [2]> ()
    three = Constant <value_ints = [3]> ()
"""

_DEFINITIONS = [
    CustomOp(
        f"""Relu <alpha, dropout> (gap, spread) => (mean, variance) {{
            {_RECTIFY}
            one = Constant <value_float = 1.0> ()
            slope = Constant <value_float: float = @alpha> ()
            bend = Sub (one, slope)
            slope_squared = Mul (slope, slope)
            bend_squared = Mul (bend, bend)
            slope_range = Sub (one, slope_squared)
            plain = LeakyRelu <alpha: float = @alpha> (gap)
            bent_lift = Mul (lift, bend)
            mean = Add (plain, bent_lift)
            passed = Mul (positive, slope_range)
            bound = Add (passed, slope_squared)
            bent_shrink = Mul (shrink, bend_squared)
            rounded_gain = Sub (bound, bent_shrink)
            gain = Relu (rounded_gain)
            undropped = Mul (floored, gain)
            variance = {DOMAIN}.Dropout <rate: float = @dropout> (mean, undropped)
        }}""",
        Layout.ELEMENTWISE,
        filters=True,
    ),
    CustomOp(
        """Gelu (centre, spread) => (mean, variance) {
            one = Constant <value_float = 1.0> ()
            half = Constant <value_float = 0.5> ()
            lowest = Constant <value_float = -6.0> ()
            highest = Constant <value_float = 6.0> ()
            root_half = Constant <value_float = 0.70710678> ()
            log_peak = Constant <value_float = -0.91893853> ()
            floored = Relu (spread)
            widened = Add (floored, one)
            narrowing = Reciprocal (widened)
            sharpness = Sqrt (narrowing)
            ratio = Mul (centre, sharpness)
            h = Clip (ratio, lowest, highest)
            z = Mul (h, root_half)
            erf = Erf (z)
            half_erf = Mul (erf, half)
            gate = Add (half, half_erf)
            z_squared = Mul (z, z)
            log_density = Sub (log_peak, z_squared)
            density = Exp (log_density)
            sharp_density = Mul (density, sharpness)
            lift = Mul (floored, sharp_density)
            gated = Mul (centre, gate)
            mean = Add (gated, lift)
            narrow_h = Mul (h, narrowing)
            steepening = Mul (narrow_h, density)
            slope = Add (gate, steepening)
            flattening = Mul (narrow_h, h)
            peak = Add (one, narrowing)
            shape = Sub (peak, flattening)
            bend = Mul (lift, shape)
            half_bend = Mul (bend, half)
            quadratic = Mul (bend, half_bend)
            slope_squared = Mul (slope, slope)
            linear = Mul (floored, slope_squared)
            variance = Add (linear, quadratic)
        }""",
        Layout.ELEMENTWISE,
    ),
    CustomOp(
        """Dropout <rate> (mean, variance) => (dropped) {
            one = Constant <value_float = 1.0> ()
            p = Constant <value_float: float = @rate> ()
            kept = Sub (one, p)
            scaled = Mul (mean, p)
            added = Mul (scaled, mean)
            total = Add (variance, added)
            dropped = Div (total, kept)
        }""",
        Layout.ELEMENTWISE,
    ),
    CustomOp(
        """FirstDropout <rate> (mean) => (variance) {
            one = Constant <value_float = 1.0> ()
            p = Constant <value_float: float = @rate> ()
            kept = Sub (one, p)
            odds = Div (p, kept)
            scaled = Mul (mean, odds)
            variance = Mul (scaled, mean)
        }""",
        Layout.ELEMENTWISE,
        filters=True,
    ),
    CustomOp(
        f"""Max (mean1, variance1, mean2, variance2) => (mean, variance) {{
            gap = Sub (mean1, mean2)
            spread = Add (variance1, variance2)
            {_RECTIFY}
            plain = Max (mean1, mean2)
            mean = Add (plain, lift)
            negative = Sub (half, half_erf)
            share1 = Mul (variance1, positive)
            share2 = Mul (variance2, negative)
            bound = Add (share1, share2)
            excess = Mul (floored, shrink)
            rounded = Sub (bound, excess)
            variance = Relu (rounded)
        }}""",
        Layout.ELEMENTWISE,
    ),
    CustomOp(
        f"""MaxPool2x2 (mean, variance) => (pooled_mean, pooled_variance) {{
            {_SLICE_BOUNDS}
            top_mean = Slice (mean, first, before_last, two, two)
            top_variance = Slice (variance, first, before_last, two, two)
            bottom_mean = Slice (mean, second, end, two, two)
            bottom_variance = Slice (variance, second, end, two, two)
            row_mean, row_variance = {DOMAIN}.Max (top_mean, top_variance, bottom_mean, bottom_variance)
            left_mean = Slice (row_mean, first, before_last, three, two)
            left_variance = Slice (row_variance, first, before_last, three, two)
            right_mean = Slice (row_mean, second, end, three, two)
            right_variance = Slice (row_variance, second, end, three, two)
            pooled_mean, pooled_variance = {DOMAIN}.Max (left_mean, left_variance, right_mean, right_variance)
        }}""",
        Layout.GIVEN_BLOCK,
    ),
    CustomOp(
        f"""SampleDropout <rate, site> (x, keys) => (y) {{
            {_STREAM}
            {_draw("draw", "index")}
            one = Constant <value_float = 1.0> ()
            nothing = Constant <value_float = 0.0> ()
            levels = Constant <value_float = 16777216.0> ()
            p = Constant <value_float: float = @rate> ()
            threshold = Mul (p, levels)
            kept = Sub (one, p)
            scale = Reciprocal (kept)
            shaped_draw = Reshape (draw, shape)
            dropped = Less (shaped_draw, threshold)
            scaled = Mul (x, scale)
            y = Where (dropped, nothing, scaled)
        }}""",
        Layout.GIVEN_BLOCK,
        images=1,
    ),
    # Box and Muller's transform of draws 2i and 2i + 1.
    CustomOp(
        f"""SampleNormal <site> (x, keys) => (noise) {{
            {_STREAM}
            next = Constant <value = uint32 {{1}}> ()
            even = Add (index, index)
            odd = Add (even, next)
            {_draw("height", "even")}
            {_draw("turn", "odd")}
            one = Constant <value_float = 1.0> ()
            minus_two = Constant <value_float = -2.0> ()
            unit = Constant <value_float = 5.9604644775390625e-08> ()
            radians = Constant <value_float = 3.7450702829239286e-07> ()
            above_zero = Add (height, one)
            uniform = Mul (above_zero, unit)
            log_uniform = Log (uniform)
            rounded = Mul (log_uniform, minus_two)
            radius_squared = Relu (rounded)
            radius = Sqrt (radius_squared)
            angle = Mul (turn, radians)
            cosine = Cos (angle)
            flat = Mul (radius, cosine)
            noise = Reshape (flat, shape)
        }}""",
        Layout.PLAIN,
    ),
    *READOUTS,
]
OPS = {op.name: op for op in _DEFINITIONS}


def functions() -> list[FunctionProto]:
    """Every op of the domain. Some call others, so a model carries them all."""
    return [parse(op.text) for op in OPS.values()]


def parse(text: str) -> FunctionProto:
    header = f'<domain: "{DOMAIN}", opset_import: ["" : {OPSET}, "{DOMAIN}" : {DOMAIN_VERSION}]>'
    return parser.parse_function(f"{header}\n{text}")


def custom_op(node: NodeProto) -> CustomOp | None:
    return OPS.get(node.op_type) if node.domain == DOMAIN else None
