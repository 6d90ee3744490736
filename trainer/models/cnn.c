/* A small, quick network for images like Fashion-MNIST's. */
#include "trainer/models/builders.h"

int build_cnn(struct graph *graph, int x, UNUSED int depth)
{
    x = layer_conv(graph, x, "conv1", 32, same(3, 3));
    x = layer_max_pool(graph, layer_norm(graph, x, "bn1", RELU), square(2, 2, 0));
    x = layer_conv(graph, x, "conv2", 64, same(3, 3));
    x = layer_max_pool(graph, layer_norm(graph, x, "bn2", RELU), square(2, 2, 0));
    x = layer_dense(graph, x, "fc1", 128, RELU);
    return layer_dense(graph, x, "fc2", layer_classes(graph), LINEAR);
}
