/* DeepPot-SE's pairs in the spline's basis. pairs.py has the same in PyTorch, and owns all
 * memory. A pair is worked out anew in each pass, which is quicker than reading it back.
 */
#include <math.h>
#include <stdint.h>

typedef int64_t Int;

typedef struct {
    Int count, elements, size;
    Int *centre, *neighbour, *types, *rows;
    double *vectors, *mean, *deviation, *sees, *polynomials, *constants;
} Pairs;

enum { CUTOFF, SMOOTH_FROM, PROTECTION, STRETCH, KNEE };

/* Every slope is by the distance. The last three numbers of a row are h times the vector. */
typedef struct {
    Int start, stride;  /* in T: where the first row's B-splines lie, and from row to row */
    double basis[ORDER], basis_slope[ORDER], row[4], radial_slope, h, h_slope, unit[3];
    const double *vector;
} Pair;

static inline __attribute__((always_inline)) Pair pair(const Pairs *all, Int i) {
    const double *given = all->constants, *v = all->vectors + 3 * i;
    Int own = all->types[all->centre[i]], other = all->types[all->neighbour[i]];
    double r = sqrt(v[0] * v[0] + v[1] * v[1] + v[2] * v[2]);
    double narrow = 1 / (given[CUTOFF] - given[SMOOTH_FROM]), u = (r - given[SMOOTH_FROM]) * narrow;
    u = u < 0 ? 0 : u > 1 ? 1 : u;
    double inverse = 1 / (r + given[PROTECTION]), bell = u * (1 - u);
    double s = (1 + u * u * u * (u * (15 - 6 * u) - 10)) * inverse;
    double s_slope = (-30 * narrow * bell * bell - s) * inverse;
    double sees = all->sees[own * all->elements + other];
    double radial = sees / all->deviation[4 * own], angular = sees / all->deviation[4 * own + 1];

    Pair p = {.vector = v, .stride = all->elements * all->size};
    p.h = angular * s * inverse;
    p.h_slope = angular * (s_slope - s * inverse) * inverse;
    p.radial_slope = radial * s_slope;
    p.row[0] = radial * (s - all->mean[4 * own]);
    for (int c = 0; c < 3; c++) p.row[c + 1] = p.h * v[c], p.unit[c] = v[c] * (1 / r);

    double at = given[STRETCH] * log(1 + s / given[KNEE]), last = all->size - ORDER;
    Int interval = at >= 0 ? at < last ? at : last : 0;  /* in bounds for a NaN too */
    double within = at - interval, pace = given[STRETCH] * s_slope / (given[KNEE] + s);
    p.start = 4 * p.stride * all->rows[all->centre[i]] + other * all->size + interval;
    for (int power = ORDER - 1; power >= 0; power--)
        for (int k = 0; k < ORDER; k++) {
            p.basis_slope[k] = p.basis_slope[k] * within + p.basis[k];
            p.basis[k] = p.basis[k] * within + all->polynomials[power * ORDER + k];
        }
    for (int k = 0; k < ORDER; k++) p.basis_slope[k] *= pace;
    return p;
}

static inline double dot(const double *a, const double *b, int count) {
    double sum = 0;
    for (int k = 0; k < count; k++) sum += a[k] * b[k];
    return sum;
}

void add_sums(const Pairs *all, double *sums) {
    for (Int i = 0; i < all->count; i++) {
        Pair p = pair(all, i);
        for (int c = 0; c < 4; c++)
            for (int k = 0; k < ORDER; k++)
                sums[p.start + c * p.stride + k] += p.row[c] * p.basis[k];
    }
}

/* From a gradient by T to that by the vectors. */
void pull(const Pairs *all, const double *by_sums, double *by_vectors) {
    for (Int i = 0; i < all->count; i++) {
        Pair p = pair(all, i);
        double by_row[4], by_distance = 0;
        for (int c = 0; c < 4; c++) {
            const double *touched = by_sums + p.start + c * p.stride;
            by_row[c] = dot(touched, p.basis, ORDER);
            by_distance += dot(touched, p.basis_slope, ORDER) * p.row[c];
        }
        by_distance += by_row[0] * p.radial_slope + dot(by_row + 1, p.vector, 3) * p.h_slope;
        for (int c = 0; c < 3; c++)
            by_vectors[3 * i + c] = by_row[c + 1] * p.h + by_distance * p.unit[c];
    }
}

/* The transpose of `pull`: how T moves as the vectors do. */
void push(const Pairs *all, const double *moves, double *moved) {
    for (Int i = 0; i < all->count; i++) {
        Pair p = pair(all, i);
        const double *move = moves + 3 * i;
        double along = dot(move, p.unit, 3), row_move[4] = {along * p.radial_slope};
        for (int c = 0; c < 3; c++)
            row_move[c + 1] = move[c] * p.h + along * p.h_slope * p.vector[c];
        for (int c = 0; c < 4; c++)
            for (int k = 0; k < ORDER; k++)
                moved[p.start + c * p.stride + k] +=
                    row_move[c] * p.basis[k] + along * p.row[c] * p.basis_slope[k];
    }
}
