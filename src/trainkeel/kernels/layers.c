/* Between PyTorch's weights and the kernels of layers.h. */
#include "layers.h"

void transpose_weights(const Layer *layers, Int count) {
    for (const Layer *l = layers; l < layers + count; l++)
        copy(matrix(l->kernel, l->outputs), transposed(matrix(l->weight, l->pitch)), l->inputs,
             l->outputs);
}

/* `out` gets the gradient by each weight and bias, one after another. */
void transpose_gradients(const Layer *layers, Int count, float *sums, float *out) {
    for (const Layer *l = layers; l < layers + count; l++) {
        Matrix by_kernel = matrix(sums + l->offset, l->outputs);
        copy(matrix(out, l->inputs), transposed(by_kernel), l->outputs, l->inputs);
        out += l->outputs * l->inputs;
        if (!l->bias) continue;
        memcpy(out, cell(by_kernel, l->inputs, 0), l->outputs * sizeof *out);
        out += l->outputs;
    }
}
