/* The VGG-16 of Paddle's cluster benchmark, with batch norm and dropout. */
#include "trainer/models/builders.h"

int build_vgg_cifar(struct graph *graph, int x, UNUSED int depth)
{
    static const int widths[] = {64, 128, 256, 512, 512};
    for (int stage = 0, unit = 0; stage < 5; stage++) {
        for (int left = stage < 2 ? 2 : 3; left > 0; left--) {
            layer_scope(graph, "features.%d.", unit++);
            x = layer_conv_bias(graph, x, "conv", widths[stage], same(3, 3), LINEAR);
            x = layer_norm(graph, x, "bn", RELU);
            if (left > 1)
                x = layer_dropout(graph, x, stage == 0 ? 0.3F : 0.4F);
        }
        x = layer_max_pool_ceil(graph, x, square(2, 2, 0)); /* so that 28x28 works too */
    }
    layer_unscope(graph);
    x = layer_dense(graph, layer_dropout(graph, x, 0.5F), "fc1", 512, LINEAR);
    x = layer_dropout(graph, layer_norm(graph, x, "bn", RELU), 0.5F);
    x = layer_dense(graph, x, "fc2", 512, LINEAR);
    return layer_dense(graph, x, "fc3", layer_classes(graph), LINEAR);
}
