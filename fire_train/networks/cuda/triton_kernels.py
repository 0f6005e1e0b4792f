"""Triton kernels for Restormer's NHWC activations, which a GPU can process only as fast as it can move them.

In the depthwise kernels, a program owns a few columns and channels and walks down a strip of rows, so that it reads
each row once. Sums are in fp32.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _tile(height, width, channels, rows, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr):
    """This program's channels, columns, rows, and the first row of its image within the batch."""
    across, groups, strips = tl.cdiv(width, COLUMNS), tl.cdiv(channels, CHANNELS), tl.cdiv(height, rows)
    program = tl.program_id(0)
    channel = program % groups * CHANNELS + tl.arange(0, CHANNELS)
    column = program // groups % across * COLUMNS + tl.arange(0, COLUMNS)
    strip = program // (groups * across)
    first = strip % strips * rows
    return channel, column[:, None], first, tl.minimum(first + rows, height), (strip // strips).to(tl.int64) * height


@triton.jit
def _three_taps(pointer, mask, STEP: tl.constexpr):
    a, b, c = tl.load(pointer, mask), tl.load(pointer + STEP, mask), tl.load(pointer + 2 * STEP, mask)
    return a[None, :], b[None, :], c[None, :]


@triton.jit
def _taps(pointer, mask, STEP: tl.constexpr):
    top, middle = _three_taps(pointer, mask, STEP), _three_taps(pointer + 3 * STEP, mask, STEP)
    return top, middle, _three_taps(pointer + 6 * STEP, mask, STEP)


@triton.jit
def _row(pointer, stride, column, width, mask):
    """A row of the tile, between its left and right shifts."""
    left = tl.load(pointer - stride, mask & (column > 0), other=0)
    return left, tl.load(pointer, mask, other=0), tl.load(pointer + stride, mask & (column + 1 < width), other=0)


@triton.jit
def _dot(total, taps, row):
    return total + taps[0] * row[0].to(tl.float32) + taps[1] * row[1].to(tl.float32) + taps[2] * row[2].to(tl.float32)


@triton.jit
def _advance(sums, taps, row):
    """Feeds in an input row. Gives the finished output row above it, and the two that are still open."""
    return _dot(sums[0], taps[2], row), (_dot(sums[1], taps[1], row), _dot(0.0, taps[0], row))


@triton.jit
def _normal(x):
    """The normal distribution and density, from one exponential (Abramowitz and Stegun 26.2.17: within 1e-7)."""
    density = 0.3989422804 * tl.exp2(-0.7213475204 * x * x)
    t = tl.fdiv(1.0, 1 + 0.2316419 * tl.abs(x))
    tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x > 0, 1 - tail, tail), density


@triton.jit(do_not_specialize=["height", "width", "rows"])
def depthwise(
    x, weight, out, gradient, x_stride, out_stride, height, width, channels, rows,
    GATED: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """A 3x3 depthwise convolution.

    If GATED, of two sets a and b of `channels` each, to give gelu(a) * b, or, from that product's `gradient`, the
    gradients of a and b.
    """
    channel, column, first, last, image = _tile(height, width, channels, rows, COLUMNS, CHANNELS)
    inside = (column < width) & (channel < channels)[None, :]
    x += (image + first - 1) * width * x_stride + (column * x_stride + channel[None, :])
    out += (image + first - 2) * width * out_stride + (column * out_stride + channel[None, :])
    if gradient is not None:
        gradient += (image + first - 2) * width * channels + (column * channels + channel[None, :])
    zero = tl.zeros((COLUMNS, CHANNELS), tl.float32)
    a_taps, a_sums = _taps(weight + 9 * channel, channel < channels, 1), (zero, zero)
    a_next = _row(x, x_stride, column, width, inside & (first > 0))
    if GATED:
        b_taps, b_sums = _taps(weight + 9 * (channels + channel), channel < channels, 1), (zero, zero)
        b_next = _row(x + channels, x_stride, column, width, inside & (first > 0))
    for row in range(first - 2, last):
        # The next row is requested before this one is used, which hides the latency of memory.
        x += width * x_stride
        wanted, done = inside & (row + 2 < tl.minimum(last + 1, height)), inside & (row >= first)
        a_row, a_next = a_next, _row(x, x_stride, column, width, wanted)
        if GATED:
            b_row, b_next = b_next, _row(x + channels, x_stride, column, width, wanted)
        if gradient is not None:
            upstream = tl.load(gradient, done).to(tl.float32)
            gradient += width * channels
        a, a_sums = _advance(a_sums, a_taps, a_row)
        if GATED:
            b, b_sums = _advance(b_sums, b_taps, b_row)
            below, density = _normal(a)
            if gradient is not None:
                tl.store(out + channels, upstream * a * below, done)
                a = upstream * b * (below + a * density)
            else:
                a = a * below * b
        tl.store(out, a, done)
        out += width * out_stride


@triton.jit
def _accumulate(totals, x, row):
    x = x.to(tl.float32)
    left, centre, right = row[0].to(tl.float32), row[1].to(tl.float32), row[2].to(tl.float32)
    return totals[0] + x * right, totals[1] + x * centre, totals[2] + x * left


@triton.jit(do_not_specialize=["height", "width", "rows"])
def depthwise_backward(
    gradient, x, weight, x_gradient, partial, x_stride, height, width, channels, rows,
    COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Both gradients of the convolution in one pass. `partial` gets each tile's share of the weight's."""
    channel, column, first, last, image = _tile(height, width, channels, rows, COLUMNS, CHANNELS)
    inside = (column < width) & (channel < channels)[None, :]
    gradient += (image + first - 1) * width * channels + (column * channels + channel[None, :])
    x += (image + first) * width * x_stride + (column * x_stride + channel[None, :])
    x_gradient += (image + first - 2) * width * x_stride + (column * x_stride + channel[None, :])
    zero = tl.zeros((COLUMNS, CHANNELS), tl.float32)
    flipped, sums = _taps(weight + 9 * channel + 8, channel < channels, -1), (zero, zero)
    top, middle, bottom = (zero, zero, zero), (zero, zero, zero), (zero, zero, zero)
    x_above, x_level, x_next = zero, zero, tl.load(x, inside, other=0)
    upstream_next = _row(gradient, channels, column, width, inside & (first > 0))
    for row in range(first - 2, last):
        gradient += width * channels
        x += width * x_stride
        wanted = inside & (row + 2 < tl.minimum(last + 1, height))
        upstream, upstream_next = upstream_next, _row(gradient, channels, column, width, wanted)
        x_below, x_next = x_next.to(tl.float32), tl.load(x, inside & (row + 3 < last), other=0)
        result, sums = _advance(sums, flipped, upstream)
        tl.store(x_gradient, result, inside & (row >= first))
        x_gradient += width * x_stride
        top, middle = _accumulate(top, x_above, upstream), _accumulate(middle, x_level, upstream)
        bottom = _accumulate(bottom, x_below, upstream)
        x_above, x_level = x_level, x_below
    partial += (tl.program_id(0) // tl.cdiv(channels, CHANNELS)).to(tl.int64) * 9 * x_stride + channel
    for tap in tl.static_range(3):
        tl.store(partial + tap * x_stride, tl.sum(top[tap], 0), channel < channels)
        tl.store(partial + (3 + tap) * x_stride, tl.sum(middle[tap], 0), channel < channels)
        tl.store(partial + (6 + tap) * x_stride, tl.sum(bottom[tap], 0), channel < channels)


@triton.jit(do_not_specialize=["pixels"])
def layer_norm(x, weight, bias, out, pixels, channels, eps, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    inside = (pixel < pixels) & (channel < channels)
    values = tl.load(x + pixel * channels + channel, inside, other=0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / channels, 0)
    normalised = centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / channels + eps)
    scale, shift = tl.load(weight + channel, channel < channels), tl.load(bias + channel, channel < channels)
    tl.store(out + pixel * channels + channel, normalised * scale + shift, inside)
