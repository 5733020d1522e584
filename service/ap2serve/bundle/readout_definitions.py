"""The definitions of the two ops that end an ap2 graph. op_definitions.py gathers them with the rest."""

from ap2serve.bundle.custom_op import CustomOp, Layout

READOUTS = [
    CustomOp(
        """GaussianSoftmax (mean, variance, amendments, basis, points, temperature)
                => (probabilities, variances, entropy, information, logit_means, logit_variances) {
            first = Constant <value_ints = [0]> ()
            second = Constant <value_ints = [1]> ()
            third = Constant <value_ints = [2]> ()
            end = Constant <value_ints = [9223372036854775807]> ()
            floor = Constant <value_float = 1e-20> ()
            tiny = Constant <value_float = 1e-37> ()
            shift = Slice (amendments, first, second, third)
            log_scale = Slice (amendments, second, third, third)
            mixing = Slice (amendments, third, end, third)
            floored_variance = Add (variance, floor)
            flat_std = Sqrt (floored_variance)
            std = Unsqueeze (flat_std, third)
            plain_centre = Unsqueeze (mean, third)
            moved = Mul (std, shift)
            amended_centre = Add (plain_centre, moved)
            centre = Div (amended_centre, temperature)
            logit_means = Squeeze (centre, third)
            scale = Exp (log_scale)
            amended_std = Mul (std, scale)
            tempered_std = Div (amended_std, temperature)
            departures = MatMul (mixing, basis)
            directions = Add (departures, points)
            deviations = Mul (tempered_std, directions)
            squared_deviations = Mul (deviations, deviations)
            logit_variances = ReduceMean <keepdims = 0> (squared_deviations, third)
            logits = Add (centre, deviations)
            log_p = LogSoftmax <axis = 1> (logits)
            p = Exp (log_p)
            average = ReduceMean <keepdims = 1> (p, third)
            probabilities = Squeeze (average, third)
            centred = Sub (p, average)
            squared = Mul (centred, centred)
            variances = ReduceMean <keepdims = 0> (squared, third)
            floored = Max (probabilities, tiny)
            log_average = Log (floored)
            terms = Mul (probabilities, log_average)
            negative_entropy = ReduceSum <keepdims = 0> (terms, second)
            entropy = Abs (negative_entropy)
            point_terms = Mul (p, log_p)
            average_terms = ReduceMean <keepdims = 0> (point_terms, third)
            negative_point_entropy = ReduceSum <keepdims = 0> (average_terms, second)
            rounded = Add (entropy, negative_point_entropy)
            information = Relu (rounded)
        }""",
        Layout.PLAIN,
    ),
    CustomOp(
        """NearestClass (features, offset, floor, centre, scale, projection, class_weight, class_bias)
                => (distance) {
            second = Constant <value_ints = [1]> ()
            moved = Add (features, offset)
            floored = Max (moved, floor)
            logarithms = Log (floored)
            centred = Sub (logarithms, centre)
            x = Mul (centred, scale)
            length = ReduceSumSquare <keepdims = 0> (x, second)
            projected = Gemm <transB = 1> (x, projection)
            discount = ReduceSumSquare <keepdims = 0> (projected, second)
            class_terms = Gemm <transB = 1> (x, class_weight, class_bias)
            nearest = ReduceMin <keepdims = 0> (class_terms, second)
            shared = Sub (length, discount)
            distance = Add (shared, nearest)
        }""",
        Layout.PLAIN,
    ),
]
