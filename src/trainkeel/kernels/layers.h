/* Dense layers, as layers.py lays them out, on a tile of rows at a time. */
#pragma once
#include "matrices.h"

/* `weight` is PyTorch's, (outputs, inputs), with rows `pitch` apart. `kernel` is its transpose.
 * The gradient by that lies `offset` numbers into the sums, and the bias's is a last row of it. */
typedef struct { Int inputs, outputs, pitch, offset; float *weight, *bias, *kernel; } Layer;

/* The rows in hand, and the sums of their thread's gradients by the layers, or null. */
typedef struct { Int part, start, count; float *sums; Ahead ahead; } Tile;

#define PRAGMA(words) _Pragma(#words)

/* Each part of the rows has a thread and sums of its own, so that the result is reproducible.
 * `border` gives the first row of a part. */
#define EACH_TILE(tile, parts, border, all_sums, size) \
    PRAGMA(omp parallel for num_threads(parts)) \
    for (Int part_ = 0; part_ < parts; part_++) \
        for (Int at_ = border(part_), end_ = border(part_ + 1); at_ < end_; at_ += TILE) \
            for (Tile own_ = {part_, at_, MIN(TILE, end_ - at_), \
                              (all_sums) ? (float *)(all_sums) + part_ * (size) : 0}, \
                      *tile = &own_; tile; tile = 0)

/* The part of a layer that takes `count` of its inputs. Only the last part has the bias. */
INLINE Layer part_of(Layer l, Int first, Int count) {
    float *bias = first + count == l.inputs ? l.bias : 0;
    Int skipped = first * l.outputs;
    return (Layer){count, l.outputs, l.pitch, l.offset + skipped, l.weight + first, bias,
                   l.kernel + skipped};
}

INLINE Matrix bias_of(Layer l) { return matrix(l.bias, 0); }

/* y = base + x W' */
INLINE void apply(Tile *t, Layer l, Matrix y, Matrix base, Matrix x) {
    multiply(y, base, x, matrix(l.kernel, l.outputs), t->count, l.outputs, l.inputs, &t->ahead);
}

/* by_x = base + by_y W, if `by_x` is wanted. */
INLINE void pull(Tile *t, Layer l, Matrix by_x, Matrix base, Matrix by_y) {
    if (!by_x.start) return;
    if (l.inputs >= LANES || l.outputs % LANES) {
        Matrix weight = matrix(l.weight, l.pitch);
        multiply(by_x, base, by_y, weight, t->count, l.inputs, l.outputs, &t->ahead);
        return;
    }
    for (Int i = 0; i < t->count; i++) /* so few inputs would leave most of a vector idle */
        for (Int k = 0; k < l.inputs; k++)
            *cell(by_x, i, k) = dot(cell(by_y, i, 0), l.kernel + k * l.outputs, l.outputs)
                + (base.start ? *cell(base, i, k) : 0);
}

/* Add to the gradient by the weight, if that is wanted. */
INLINE void learn(Tile *t, Layer l, Matrix x, Matrix by_y) {
    if (!t->sums) return;
    Matrix sums = matrix(t->sums + l.offset, l.outputs);
    multiply(sums, sums, transposed(x), by_y, l.inputs, l.outputs, t->count, &t->ahead);
}

INLINE void learn_bias(Tile *t, Layer l, Matrix by_y) {
    if (!t->sums || !l.bias) return;
    float *sums = t->sums + l.offset + l.inputs * l.outputs;
    for (Int i = 0; i < t->count; i++) add_scaled(sums, 1, cell(by_y, i, 0), l.outputs);
}
