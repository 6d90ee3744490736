/* torchvision's AlexNet. */
#include "trainer/models/builders.h"

int build_alexnet(struct graph *graph, int x, UNUSED int depth)
{
    x = layer_conv_bias(graph, x, "features.0", 64, square(11, 4, 2), RELU);
    x = layer_max_pool(graph, x, square(3, 2, 0));
    x = layer_conv_bias(graph, x, "features.3", 192, same(5, 5), RELU);
    x = layer_max_pool(graph, x, square(3, 2, 0));
    x = layer_conv_bias(graph, x, "features.6", 384, same(3, 3), RELU);
    x = layer_conv_bias(graph, x, "features.8", 256, same(3, 3), RELU);
    x = layer_conv_bias(graph, x, "features.10", 256, same(3, 3), RELU);
    x = layer_adaptive_pool(graph, layer_max_pool(graph, x, square(3, 2, 0)), 6);
    x = layer_dense(graph, layer_dropout(graph, x, 0.5F), "classifier.1", 4096, RELU);
    x = layer_dense(graph, layer_dropout(graph, x, 0.5F), "classifier.4", 4096, RELU);
    return layer_dense(graph, x, "classifier.6", layer_classes(graph), LINEAR);
}
