/* The parts of SeqNN in which PyTorch spends its time on memory, and not on arithmetic.
 *
 * The Python files beside this one give the shapes, and own all memory. They pad what the loops
 * step through, so that none has a remainder.
 */
#include "functions.h"
#include "matrices.h"

#define AHEAD 32 /* rows to prefetch by, where the CPU cannot foresee the order of the reads */

typedef uint8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

/* The last vector of a row overlaps the one before it. */
#define EACH_VECTOR(j, channels) \
    for (Int next = 0, j; j = MIN(next, (channels) - LANES), next < (channels); next += LANES)

/* ---- The first convolution and its pool ---- */

typedef struct {
    Int samples, bins, channels, pool, n_tables, n_words;
    const int16_t *words; /* (samples, n_words) */
    uint8_t *argmax;      /* (samples, bins, channels), or null */
} Lookup;

/* `tables` is (channels / GROUP, n_tables, WORDS, GROUP), so a group's tables stay in the cache. */
void look_up(const Lookup *s, const float *tables, float *out, Int threads) {
    const Lookup l = *s;
#pragma omp parallel for collapse(3) num_threads(threads)
    for (Int sample = 0; sample < l.samples; sample++)
        for (Int c = 0; c < l.channels; c += LANES)
            for (Int bin = 0; bin < l.bins; bin++) {
                const float *own = tables + c / GROUP * GROUP * l.n_tables * WORDS + c % GROUP;
                const int16_t *words = l.words + sample * l.n_words + bin * l.pool;
                Vector best = all(-__builtin_inff());
                Mask place = {0};
                for (int i = 0; i < l.pool; i++) {
                    Vector sum = VECTOR(own + words[i] * GROUP);
                    for (Int t = 1; t < l.n_tables; t++)
                        sum += VECTOR(own + (t * WORDS + words[i + t * WORD]) * GROUP);
                    Mask wins = sum > best;
                    best = where(wins, sum, best);
                    place = (wins & i) | (~wins & place);
                }
                Int at = (sample * l.bins + bin) * l.channels + c;
                VECTOR(out + at) = best;
                if (l.argmax) *(Bytes *)(l.argmax + at) = __builtin_convertvector(place, Bytes);
            }
}

/* Each sample adds to tables of its own. */
void look_up_backward(const Lookup *s, const float *grad, float *tables, Int threads) {
    const Lookup l = *s;
#pragma omp parallel for collapse(2) num_threads(threads)
    for (Int sample = 0; sample < l.samples; sample++)
        for (Int first = 0; first < l.channels; first += GROUP) {
            float *own = tables + (sample * l.channels + first) * l.n_tables * WORDS;
            for (Int bin = 0; bin < l.bins; bin++) {
                Int at = (sample * l.bins + bin) * l.channels + first;
                const int16_t *words = l.words + sample * l.n_words + bin * l.pool;
                __builtin_prefetch(grad + at + AHEAD * l.channels);
                __builtin_prefetch(l.argmax + at + AHEAD * l.channels);
                for (Int t = 0; t < l.n_tables; t++)
                    for (Int c = 0; c < GROUP; c++) {
                        Int word = words[l.argmax[at + c] + t * WORD];
                        own[(t * WORDS + word) * GROUP + c] += grad[at + c];
                    }
            }
        }
}

/* ---- The pool of pairs ---- */

/* `x` is (pairs, 2, width). A NaN wins. `second_won` may be null. */
void pool_pairs(const float *x, Int pairs, Int width, float *out, uint8_t *second_won,
                Int threads) {
#pragma omp parallel for num_threads(threads)
    for (Int i = 0; i < pairs; i++)
        EACH_VECTOR(j, width) {
            const float *both = x + 2 * i * width + j;
            Vector first = VECTOR(both), second = VECTOR(both + width);
            Mask wins = (second > first) | (second != second);
            VECTOR(out + i * width + j) = where(wins, second, first);
            if (second_won)
                *(Bytes *)(second_won + i * width + j) = __builtin_convertvector(wins, Bytes);
        }
}

void pool_pairs_backward(const float *restrict grad, Int pairs, Int width, float *restrict out,
                         const uint8_t *restrict second_won, Int threads) {
#pragma omp parallel for num_threads(threads)
    for (Int i = 0; i < pairs; i++)
#pragma omp simd
        for (Int j = 0; j < width; j++) {
            float given = grad[i * width + j];
            out[2 * i * width + j] = second_won[i * width + j] ? 0 : given;
            out[(2 * i + 1) * width + j] = second_won[i * width + j] ? given : 0;
        }
}

/* ---- Batch norm and GELU ---- */

/* A matrix is taken a chunk of rows at a time, and each chunk has two rows of sums of its own. */
typedef struct { Int rows, width, chunk, threads; const float *x; } Norm;

#define EACH_ROW(n, i) \
    _Pragma("omp parallel for num_threads(n.threads)") \
    for (Int first = 0; first < n.rows; first += n.chunk) \
        for (Int i = first; i < MIN(first + n.chunk, n.rows); i++)

/* GELU's tanh form is z sigmoid(LINEAR z + CUBIC z^3). */
#define LINEAR 1.5957691216f
#define CUBIC 0.0713548163f

INLINE Vector gate_of(Vector z) { return sigmoid(z * (LINEAR + CUBIC * z * z)).value; }

/* The sums of x and of its square. */
void moments(const Norm *s, double *sums) {
    const Norm n = *s;
    EACH_ROW(n, i) {
        double *restrict own = sums + first / n.chunk * 2 * n.width;
        for (Int j = 0; j < n.width; j++) {
            double x = n.x[i * n.width + j];
            own[j] += x;
            own[n.width + j] += x * x;
        }
    }
}

/* `columns` has three rows: each column's mean, scale and bias. */
void norm_gelu(const Norm *s, const float *columns, float *out) {
    const Norm n = *s;
    const float *mean = columns, *scale = mean + n.width, *bias = scale + n.width;
    EACH_ROW(n, i)
        for (Int j = 0, at = i * n.width; j < n.width; j += LANES, at += LANES) {
            Vector z = (VECTOR(n.x + at) - VECTOR(mean + j)) * VECTOR(scale + j) + VECTOR(bias + j);
            VECTOR(out + at) = z * gate_of(z);
        }
}

/* The gradient by GELU's input, with the sums of that and of its product with x - mean. */
void gelu_backward(const Norm *s, const float *columns, const float *grad, float *out,
                   float *sums) {
    const Norm n = *s;
    const float *mean = columns, *scale = mean + n.width, *bias = scale + n.width;
    EACH_ROW(n, i) {
        float *own = sums + first / n.chunk * 2 * n.width;
        for (Int j = 0, at = i * n.width; j < n.width; j += LANES, at += LANES) {
            Vector centred = VECTOR(n.x + at) - VECTOR(mean + j);
            Vector z = centred * VECTOR(scale + j) + VECTOR(bias + j), gate = gate_of(z);
            Vector slope = gate + z * gate * (1 - gate) * (LINEAR + 3 * CUBIC * z * z);
            Vector inner = VECTOR(grad + at) * slope;
            VECTOR(out + at) = inner;
            VECTOR(own + j) += inner;
            VECTOR(own + n.width + j) += inner * centred;
        }
    }
}

/* Carry that gradient through the norm, in place. `columns` has four rows. */
void norm_backward(const Norm *s, const float *columns, float *grad) {
    const Norm n = *s;
    const float *mean = columns, *scale = mean + n.width;
    const float *offset = scale + n.width, *tilt = offset + n.width;
    EACH_ROW(n, i)
        for (Int j = 0, at = i * n.width; j < n.width; j += LANES, at += LANES) {
            Vector centred = VECTOR(n.x + at) - VECTOR(mean + j);
            Vector shared = VECTOR(offset + j) + centred * VECTOR(tilt + j);
            VECTOR(grad + at) = (VECTOR(grad + at) - shared) * VECTOR(scale + j);
        }
}

/* ---- Convolutions ---- */

/* A group of outputs is computed at a few points, and a tile of groups at a time. */
typedef struct {
    Int samples, length, inputs, outputs, input_pitch, output_pitch, width, tile, threads;
    const float *x, *input_transform, *output_transform;
    float *scratch;
} Conv;

/* The values at each point, as one matrix of tile x channels after another. */
INLINE Matrix at_point(Matrix m, Int point, Int rows) { return from(m, point * rows, 0); }

/* Transform `count` rows for each group of a tile. Those beyond the sample's ends are zeros. */
INLINE void to_points(const Conv *c, int points, int count, const float *transform,
                      const float *sample, Int channels, Int first, Matrix out) {
    for (Int group = 0; group < c->tile; group++, first += points - c->width + 1)
        EACH_VECTOR(j, channels) {
            Vector rows[8];
            for (int i = 0; i < count; i++) {
                int is_inside = first + i >= 0 && first + i < c->length;
                const float *row = sample + (first + i) * channels + j;
                __builtin_prefetch(row + AHEAD * channels);
                rows[i] = is_inside ? VECTOR(row) : all(0);
            }
            for (int point = 0; point < points; point++) {
                Vector sum = all(0);
                for (int i = 0; i < count; i++) sum += transform[point * count + i] * rows[i];
                VECTOR(cell(at_point(out, point, c->tile), group, j)) = sum;
            }
        }
}

INLINE void from_points(const Conv *c, int points, int count, Matrix values, const float *bias,
                        float *sample, Int first) {
    for (Int group = 0; group < c->tile; group++, first += count)
        EACH_VECTOR(j, c->outputs) {
            Vector sums[4];
            for (int i = 0; i < count; i++) sums[i] = VECTOR(bias + j);
            for (int point = 0; point < points; point++) {
                Vector value = VECTOR(cell(at_point(values, point, c->tile), group, j));
                for (int i = 0; i < count; i++)
                    sums[i] += c->output_transform[point * count + i] * value;
            }
            for (int i = 0; i < count; i++) {
                float *row = sample + (first + i) * c->outputs + j;
                __builtin_prefetch(row + AHEAD * c->outputs, 1);
                if (first + i < c->length) VECTOR(row) = sums[i];
            }
        }
}

/* One thread's tiles. With `grad` it adds to the gradients of the kernel and of the bias, of which
 * each thread has its own, and else it fills `out`. */
INLINE void conv_tiles(Conv c, int points, int count, Int thread, float *kernel, float *bias,
                       const float *grad, float *out) {
    Int tile = c.tile, wide = c.output_pitch, tiles = (c.length - 1) / (tile * count) + 1;
    float *own = c.scratch + thread * points * tile * (c.input_pitch + wide);
    Matrix x = matrix(own, c.input_pitch), y = matrix(own + points * tile * c.input_pitch, wide);
    Matrix taps = matrix(grad ? kernel + thread * points * c.input_pitch * wide : kernel, wide);
    Int total = c.samples * tiles;
    for (Int n = total * thread / c.threads; n < total * (thread + 1) / c.threads; n++) {
        Int start = n / tiles * c.length, first = n % tiles * tile * count;
        const float *sample = c.x + start * c.inputs;
        to_points(&c, points, points, c.input_transform, sample, c.inputs, first - c.width / 2, x);
        if (grad) {
            sample = grad + start * c.outputs;
            to_points(&c, points, count, c.output_transform, sample, c.outputs, first, y);
            Matrix sums = at_point(y, points > 1, tile); /* at the point 1, a value is the sum */
            for (Int group = 0; group < tile; group++)
                add_scaled(bias + thread * wide, 1, cell(sums, group, 0), wide);
            for (int p = 0; p < points; p++)
                add_product(at_point(taps, p, c.input_pitch), transposed(at_point(x, p, tile)),
                            at_point(y, p, tile), c.inputs, wide, tile);
        } else {
            for (int p = 0; p < points; p++)
                set_product(at_point(y, p, tile), at_point(x, p, tile), at_point(taps, p, c.inputs),
                            tile, wide, c.inputs);
            from_points(&c, points, count, y, bias, out + start * c.outputs, first);
        }
    }
}

static void conv(const Conv *c, float *kernel, float *bias, const float *grad, float *out) {
#pragma omp parallel for num_threads(c->threads)
    for (Int thread = 0; thread < c->threads; thread++)
        if (c->width == 5) conv_tiles(*c, 8, 4, thread, kernel, bias, grad, out);
        else conv_tiles(*c, 1, 1, thread, kernel, bias, grad, out);
}

void convolve(const Conv *c, float *kernel, float *bias, float *out) {
    conv(c, kernel, bias, 0, out);
}

void weight_gradients(const Conv *c, const float *grad, float *by_kernel, float *by_bias) {
    conv(c, by_kernel, by_bias, grad, 0);
}

/* ---- Attention ---- */

/* A head is one of a sample's. Arrays that end in _t are transposed, with rows `pitch` apart, or
 * twice that for the distances. With no positions, p and r are null. */
typedef struct {
    Int heads, own_heads, length, padded, pitch, key_size, value_size, tile, parts, threads;
    float *q, *p, *k_t, *r_t, *scratch;
    const Int *drop_counts, *const *dropped; /* for each head and tile, or null */
} Attention;

/* A tile of one head's queries, and the work space of its thread. */
typedef struct {
    Int head, first, nearest; /* its first query, and the first distance that it meets */
    Matrix q, p, weights, band, grad;
} Tile;

static Tile tile_of(const Attention *a, Int thread, Int head, Int first) {
    Int at = (head * a->padded + first) * a->key_size, size = a->tile * a->pitch;
    float *own = a->scratch + thread * 3 * size;
    return (Tile){
        head, first, a->padded - a->tile - first,
        matrix(a->q + at, a->key_size), matrix(a->p ? a->p + at : 0, a->key_size),
        matrix(own, a->pitch), matrix(own + size, a->pitch), matrix(own + 2 * size, a->pitch),
    };
}

/* Each head's tiles are dealt to `parts` tasks, so that a few heads can keep many threads busy. */
#define EACH_TILE(a, task, first) \
    _Pragma("omp parallel for num_threads(a->threads)") \
    for (Int thread = 0; thread < a->threads; thread++) \
        for (Int task = thread; task < a->heads * a->parts; task += a->threads) \
            for (Int first = task % a->parts * a->tile; first < a->length; \
                 first += a->parts * a->tile)

/* Where a query's first key lies in the band of distances. */
INLINE float *by_key(const Attention *a, Matrix band, Int i) {
    return cell(band, i, a->tile - 1 - i);
}

/* Replace a row by the softmax of its first `length` values, with `added` if that is not null. */
static void softmax(float *row, const float *added, Int length, Int padded) {
    for (Int j = length; j < padded; j++) row[j] = -__builtin_inff();
    Vector most = all(-__builtin_inff()), sums = all(0);
    for (Int j = 0; j < padded; j += LANES) {
        Vector logit = VECTOR(row + j) + (added ? VECTOR(added + j) : all(0));
        VECTOR(row + j) = logit;
        most = where(logit > most, logit, most);
    }
    float largest = most[0], sum = 0;
    for (int j = 1; j < LANES; j++) largest = most[j] > largest ? most[j] : largest;
    for (Int j = 0; j < padded; j += LANES) {
        VECTOR(row + j) = exponential(VECTOR(row + j) - largest);
        sums += VECTOR(row + j);
    }
    for (int j = 0; j < LANES; j++) sum += sums[j];
    for (Int j = 0; j < padded; j += LANES) VECTOR(row + j) *= 1 / sum;
}

static void weigh(const Attention *a, Tile t) {
    Int size = a->key_size;
    Matrix k_t = matrix(a->k_t + t.head * size * a->pitch, a->pitch);
    set_product(t.weights, t.q, k_t, a->tile, a->padded, size);
    if (a->p) {
        Matrix r_t = matrix(a->r_t + t.head % a->own_heads * size * 2 * a->pitch, 2 * a->pitch);
        set_product(t.band, t.p, from(r_t, 0, t.nearest), a->tile, a->padded + a->tile, size);
    }
    for (Int i = 0; i < a->tile; i++)
        softmax(cell(t.weights, i, 0), a->p ? by_key(a, t.band, i) : 0, a->length, a->padded);
}

static void drop(const Attention *a, Tile t, Matrix values) {
    if (!a->dropped) return;
    Int number = (t.head * a->padded + t.first) / a->tile;
    uint32_t length = a->length;
    for (Int n = 0; n < a->drop_counts[number]; n++) {
        uint32_t position = a->dropped[number][n];
        *cell(values, position / length, position % length) = 0;
    }
}

void attend(const Attention *a, float *v, float *out) {
    Int size = a->value_size;
    EACH_TILE(a, task, first) {
        Tile t = tile_of(a, thread, task / a->parts, first);
        Int at = t.head * a->padded * size;
        weigh(a, t);
        drop(a, t, t.weights);
        Matrix mixed = matrix(out + at + first * size, size);
        set_product(mixed, t.weights, matrix(v + at, size), a->tile, size, a->length);
    }
}

/* `shared` is each query's out . grad. The transposed gradients are sums for each task. */
typedef struct {
    float *k, *r, *v_t, *grad, *shared, *grad_q, *grad_p, *grad_k_t, *grad_v_t, *grad_r_t;
} Backward;

void attend_backward(const Attention *a, const Backward *b) {
    Int tile = a->tile, keys = a->padded, pitch = a->pitch, size = a->key_size;
    Int values = a->value_size, distances = keys + tile;
    EACH_TILE(a, task, first) {
        Tile t = tile_of(a, thread, task / a->parts, first);
        Int query = t.head * keys + first;
        Matrix grad_out = matrix(b->grad + query * values, values);
        weigh(a, t);
        Matrix v_t = matrix(b->v_t + t.head * values * pitch, pitch);
        set_product(t.grad, grad_out, v_t, tile, keys, values);
        drop(a, t, t.grad);
        for (Int i = 0; i < tile; i++) { /* from the weights' gradient to the logits' */
            float *grad = cell(t.grad, i, 0), *band = by_key(a, t.band, i);
            const float *weights = cell(t.weights, i, 0), shared = b->shared[query + i];
            memset(cell(t.band, i, 0), 0, tile * sizeof(float));
            memset(cell(t.band, i, keys), 0, tile * sizeof(float));
            for (Int j = 0; j < keys; j += LANES)
                VECTOR(band + j) = VECTOR(grad + j) =
                    (VECTOR(grad + j) - shared) * VECTOR(weights + j);
        }
        drop(a, t, t.weights);
        Matrix grad_v_t = matrix(b->grad_v_t + task * values * pitch, pitch);
        add_product(grad_v_t, transposed(grad_out), t.weights, values, keys, tile);

        Matrix k = matrix(b->k + t.head * keys * size, size);
        Matrix grad_k_t = matrix(b->grad_k_t + task * size * pitch, pitch);
        set_product(matrix(b->grad_q + query * size, size), t.grad, k, tile, size, keys);
        add_product(grad_k_t, transposed(t.q), t.grad, size, keys, tile);
        if (!a->p) continue;
        Matrix r = matrix(b->r + (t.head % a->own_heads * 2 * keys + t.nearest) * size, size);
        Matrix grad_r_t = matrix(b->grad_r_t + task * size * 2 * pitch + t.nearest, 2 * pitch);
        set_product(matrix(b->grad_p + query * size, size), t.band, r, tile, size, distances);
        add_product(grad_r_t, transposed(t.p), t.band, size, distances, tile);
    }
}
