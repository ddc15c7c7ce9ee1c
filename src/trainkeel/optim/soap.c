/* SOAP's update of small weights, each of which stays in the cache from its gradient to its new
 * value. soap.py has the same in PyTorch, turns the bases, and owns all memory.
 */
#include <tgmath.h>

#include "matrices.h"

typedef struct { Int size; Real *covariances, *bases; } Axis;
typedef struct { Int numbers, axes; Real *means, *squares; Axis axis[]; } Stack;
typedef struct { const Stack *stack; Int place; Real *weight, *gradient; } Weight;
typedef struct { double beta1, beta2, rate, shrink, eps, floor, decay, share; } Settings;

/* Each step below writes to the half of the scratch space that it does not read. */
INLINE Real *other_half(Real *scratch, const Real *values) {
    return values == scratch ? scratch + ROOM : scratch;
}

INLINE Matrix own(const Axis *axis, Real *stacked, Int place) {
    return matrix(stacked + place * axis->size * axis->size, axis->size);
}

static void add_to_covariances(Weight w, const Settings *s, Real *scratch) {
    Real *values = w.gradient;
    for (const Axis *axis = w.stack->axis; axis < w.stack->axis + w.stack->axes; axis++) {
        Int size = axis->size, rest = w.stack->numbers / size;
        Matrix rows = matrix(values, rest), columns = matrix(other_half(scratch, values), size);
        Matrix covariance = own(axis, axis->covariances, w.place);
        Matrix added = matrix(scratch + 2 * ROOM, size);
        copy(columns, transposed(rows), rest, size);
        set_product(added, rows, columns, size, size, rest);
        Real decay = s->decay, share = s->share;
        for (Int i = 0; i < size * size; i++)
            covariance.start[i] = decay * covariance.start[i] + share * added.start[i];
        values = columns.start;
    }
}

/* Each product moves the first axis to the end, so the axes finish in their original order. */
static Real *rotate(Weight w, Real *values, int is_back, Real *scratch) {
    for (const Axis *axis = w.stack->axis; axis < w.stack->axis + w.stack->axes; axis++) {
        Int size = axis->size, rest = w.stack->numbers / size;
        Matrix basis = own(axis, axis->bases, w.place), rows = transposed(matrix(values, rest));
        values = other_half(scratch, values);
        if (is_back) basis = transposed(basis);
        set_product(matrix(values, size), rows, basis, rest, size, size);
    }
    return values;
}

static void update(Weight w, const Settings *s, Real *scratch) {
    const Int count = w.stack->numbers;
    Real *mean = w.stack->means + w.place * count, *square = w.stack->squares + w.place * count;
    if (s->share) add_to_covariances(w, s, scratch);
    const Real *gradient = rotate(w, w.gradient, 0, scratch);
    Real new_mean = 1 - s->beta1, old_square = s->beta2, new_square = 1 - s->beta2, total = 0;
#pragma omp simd reduction(+ : total)
    for (Int i = 0; i < count; i++) {
        mean[i] += new_mean * (gradient[i] - mean[i]);
        square[i] = old_square * square[i] + new_square * gradient[i] * gradient[i];
        total += square[i];
    }
    Real least = s->floor * s->floor * total / count + s->eps * s->eps;
    for (Int i = 0; i < count; i++) scratch[i] = mean[i] / sqrt(square[i] + least);
    const Real *direction = rotate(w, scratch, 1, scratch), shrink = s->shrink, rate = s->rate;
    for (Int i = 0; i < count; i++) w.weight[i] = shrink * w.weight[i] - rate * direction[i];
}

/* `scratch` is (threads, 3, ROOM). Neither a weight nor a covariance is larger than ROOM. */
void update_weights(const Weight *weights, Int count, const Settings *s, Real *scratch,
                    Int threads) {
#pragma omp parallel for num_threads(threads)
    for (Int thread = 0; thread < threads; thread++)
        for (Int i = thread; i < count; i += threads)
            update(weights[i], s, scratch + thread * 3 * ROOM);
}
