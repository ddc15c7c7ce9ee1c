/* MEGNet from its embeddings to its output, as model.py, block.py and set2set.py define it.
 *
 * A layer whose input has several parts is computed as a sum of terms, one for each part. So the
 * products with an atom are taken once, and not once for each of its bonds.
 */
#include <math.h>

#include "tape.h"

/* The layers, in the order of fused.py. The first block's input nets are the model's own. */
typedef struct { Layer atom_input[2], bond_input[2], state_input[2]; } Inputs;
typedef struct { Inputs in; Layer bond_update[3], atom_update[3], state_update[3]; } Block;
typedef struct { Layer memory, gates; } Pool;
typedef struct { Pool atom_pool, bond_pool; Layer readout[3]; Block blocks[]; } Layers;

typedef struct {
    Int atoms, bonds, frames, depth, set2set_steps;
    Int *frame, *centre, *neighbour, *bond_frame;
    float *bond_in_atom, *bonds_in_frame, *atom_in_frame, *atom_copies, *bond_copies;
    float *lengths, *centres;
} Graph;

typedef struct { Node v, e, u; } Features;

#define ACTIVATED(layer, ...) {layer, 1, {__VA_ARGS__}}
#define LINEAR(layer, ...) {layer, 0, {__VA_ARGS__}}

static Node linear(Tape *tape, Layer layer, Node x) {
    return run(tape, (Net){x, .steps = {LINEAR(layer)}}).result;
}

static Node input_net(Tape *tape, const Layer *layers, Node x, float *centres) {
    return run(tape, (Net){x, centres, {ACTIVATED(layers[0]), ACTIVATED(layers[1])}}).result;
}

/* ---- Message passing ---- */

static Features message_passing(Tape *tape, const Graph *g, const Block *b, Features x,
                                int is_first) {
    Node v = is_first ? x.v : input_net(tape, b->in.atom_input, x.v, 0);
    Node u = is_first ? x.u : input_net(tape, b->in.state_input, x.u, 0);
#define PART(layers, which) part_of((layers)[0], (which) * v.width, v.width)

    const Layer *l = b->bond_update;
    Term state = {linear(tape, PART(l, 3), u), g->frame};
    Term centre = {run(tape, (Net){v, .steps = {LINEAR(PART(l, 0), state)}}).result, g->centre};
    Term neighbour = {linear(tape, PART(l, 1), v), g->neighbour};
    Step steps[] = {ACTIVATED(b->in.bond_input[0]), ACTIVATED(b->in.bond_input[1]),
                    ACTIVATED(PART(l, 2), centre, neighbour), ACTIVATED(l[1]), LINEAR(l[2])};
    Net bonds = {x.e, .skip = x.e, .groups = {g->atoms, g->centre, g->bond_in_atom}};
    for (int k = is_first ? 2 : 0, n = 0; k < 5; k++) bonds.steps[n++] = steps[k];
    bonds = run(tape, bonds);

    l = b->atom_update;
    Term own = {linear(tape, PART(l, 1), v)};
    state = (Term){linear(tape, PART(l, 2), u), g->frame};
    Net atoms = run(tape, (Net){
        bonds.means,
        .steps = {ACTIVATED(PART(l, 0), own, state), ACTIVATED(l[1]), LINEAR(l[2])},
        .skip = x.v,
        .groups = {g->frames, g->frame, g->atom_in_frame},
    });

    l = b->state_update;
    Node bond_mean = mean(tape, bonds.means, (Groups){g->frames, g->frame, g->bonds_in_frame});
    Term of_atoms = {linear(tape, PART(l, 1), atoms.means)};
    state = (Term){linear(tape, PART(l, 2), u)};
    Net frames = run(tape, (Net){
        bond_mean,
        .steps = {ACTIVATED(PART(l, 0), of_atoms, state), ACTIVATED(l[1]), LINEAR(l[2])},
        .skip = x.u,
    });
    return (Features){atoms.result, bonds.result, frames.result};
}

/* ---- Set2Set ---- */

/* One round, from the LSTM's gates to q, then attention. The result is q and what it read. */
typedef struct { Node memory, gates, result; Int *frame; float *copies, *weights; } Round;

INLINE float hard_sigmoid(float x) { return x < -2.5f ? 0 : x > 2.5f ? 1 : 0.2f * x + 0.5f; }
INLINE float hard_slope(float x) { return x > -2.5f && x < 2.5f ? 0.2f : 0; }
enum { ENTRY, FORGET, CANDIDATE, OUTPUT };

static void attend(const Round *r) {
    Int width = r->memory.width;
    for (Int start = 0, end; start < r->memory.rows; start = end) {
        float *q = value_of(r->result, r->frame[start]), *weights = r->weights;
        float peak = -INFINITY, total = 0;
        for (end = start; end < r->memory.rows && r->frame[end] == r->frame[start]; end++) {
            weights[end] = dot(value_of(r->memory, end), q, width);
            if (weights[end] > peak) peak = weights[end];
        }
        /* This runs over into the next frame, whose scores are yet to be written. */
        for (Int i = start; i < end; i += LANES)
            VECTOR(weights + i) = exponential(VECTOR(weights + i) - peak);
        for (Int i = start; i < end; i++) total += weights[i] *= r->copies[i];
        for (Int i = start; i < end; i++) weights[i] /= total;
        for (Int j = 0; j < width; j += LANES) {
            Vector read = {0};
            for (Int i = start; i < end; i++)
                read += weights[i] * VECTOR(value_of(r->memory, i) + j);
            VECTOR(q + width + j) = read;
        }
    }
}

static void round_backward(Tape *tape, void *recorded) {
    const Round r = *(Round *)recorded;
    Int width = r.memory.width;
    for (Int i = 0; i < r.memory.rows;) {
        Int frame = r.frame[i];
        float *q = value_of(r.result, frame), *by_q = gradient_of(r.result, frame);
        float *by_read = by_q + width, shared = dot(q + width, by_read, width);
        for (; i < r.memory.rows && r.frame[i] == frame; i++) {
            float by_score = r.weights[i] * (dot(value_of(r.memory, i), by_read, width) - shared);
            add_scaled(gradient_of(r.memory, i), r.weights[i], by_read, width);
            add_scaled(gradient_of(r.memory, i), by_score, q, width);
            add_scaled(by_q, by_score, value_of(r.memory, i), width);
        }
    }
    for (Int frame = 0; frame < r.gates.rows; frame++)
        for (Int j = 0; j < width; j++) {
            float *x = value_of(r.gates, frame) + j, *by_x = gradient_of(r.gates, frame) + j;
            float entry = hard_sigmoid(x[ENTRY * width]), candidate = tanhf(x[CANDIDATE * width]);
            float cell = tanhf(entry * candidate), by_q = gradient_of(r.result, frame)[j];
            float by_cell = by_q * hard_sigmoid(x[OUTPUT * width]) * (1 - cell * cell);
            by_x[ENTRY * width] = by_cell * candidate * hard_slope(x[ENTRY * width]);
            by_x[CANDIDATE * width] = by_cell * entry * (1 - candidate * candidate);
            by_x[OUTPUT * width] = by_q * cell * hard_slope(x[OUTPUT * width]);
        }
}

/* `frame` is that of each row, and ascends. */
static Node set2set(Tape *tape, const Graph *g, Pool pool, Node set, Int *frame, float *copies) {
    Node memory = linear(tape, pool.memory, set);
    Int width = memory.width;
    Node result = zero_node(tape, g->frames, 2 * width);
    for (Int step = 0; step < g->set2set_steps; step++) {
        Node gates = linear(tape, pool.gates, result);
        result = zero_node(tape, g->frames, 2 * width);
        for (Int i = 0; i < g->frames; i++)
            for (Int j = 0; j < width; j++) {
                float *x = value_of(gates, i) + j;
                float cell = hard_sigmoid(x[ENTRY * width]) * tanhf(x[CANDIDATE * width]);
                value_of(result, i)[j] = hard_sigmoid(x[OUTPUT * width]) * tanhf(cell);
            }
        Round r = {memory, gates, result, frame, copies, floats(tape, set.rows)};
        attend(&r);
        record(tape, round_backward, &r, sizeof r);
    }
    return result;
}

/* ---- The model ---- */

/* A tape that knows its ends. */
typedef struct { Tape tape; Node atoms, state, output; } Pass;

static Node given(Tape *tape, float *values, Int rows, Int width) {
    return (Node){rows, width, values, new_gradient(tape, rows * width)};
}

static void compute(Pass *pass, const Graph *g, const Layers *layers, float *atoms, float *state) {
    Tape *tape = &pass->tape;
    const Inputs *in = &layers->blocks[0].in;
    tape->room = g->atoms * MAX_WIDTH;
    tape->spare = zeros(tape, 2 * (tape->threads - 1) * tape->room);
    pass->atoms = given(tape, atoms, g->atoms, in->atom_input[0].inputs);
    pass->state = given(tape, state, g->frames, in->state_input[0].inputs);
    Features x = {
        input_net(tape, in->atom_input, pass->atoms, 0),
        input_net(tape, in->bond_input, (Node){g->bonds, 1, g->lengths}, g->centres),
        input_net(tape, in->state_input, pass->state, 0),
    };
    for (Int k = 0; k < g->depth; k++) x = message_passing(tape, g, layers->blocks + k, x, k == 0);
    Node of_atoms = set2set(tape, g, layers->atom_pool, x.v, g->frame, g->atom_copies);
    Node of_bonds = set2set(tape, g, layers->bond_pool, x.e, g->bond_frame, g->bond_copies);
    const Layer *l = layers->readout;
    Int width = of_atoms.width;
    Term first = {linear(tape, part_of(l[0], 0, width), of_atoms)};
    Term second = {linear(tape, part_of(l[0], width, width), of_bonds)};
    Layer third = part_of(l[0], 2 * width, x.u.width);
    Net readout = {x.u, .steps = {ACTIVATED(third, first, second), ACTIVATED(l[1]), LINEAR(l[2])}};
    pass->output = run(tape, readout).result;
}

static void store(float *to, const float *values, Node n) {
    memcpy(to, values, n.rows * n.width * sizeof(float));
}

/* Returns what `backward` and `release` take, or null if the memory ran out. */
Pass *forward(const Graph *g, const Layers *layers, float *atoms, float *state, float *output,
              Int threads, Int keeps, Int size) {
    Pass *volatile pass = malloc(sizeof *pass);
    if (!pass) return 0;
    pass->tape = (Tape){threads, keeps, size};
    if (setjmp(pass->tape.on_failure)) {
        release(&pass->tape);
        return 0;
    }
    compute(pass, g, layers, atoms, state);
    store(output, pass->output.values, pass->output);
    return pass;
}

void backward(Pass *pass, float *by_output, float *by_atoms, float *by_state, float *sums) {
    pass->tape.sums = sums;
    clear_gradients(&pass->tape);
    store(pass->output.gradient, by_output, pass->output);
    play_backward(&pass->tape);
    store(by_atoms, pass->atoms.gradient, pass->atoms);
    store(by_state, pass->state.gradient, pass->state);
}
