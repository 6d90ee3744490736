/* LeNet. With no batch norm or dropout, one large batch gives the mean gradient of its parts. */
#include "trainer/models/builders.h"

int build_lenet(struct graph *graph, int x, UNUSED int depth)
{
    x = layer_conv_bias(graph, x, "conv1", 32, same(5, 5), RELU);
    x = layer_max_pool(graph, x, square(2, 2, 0));
    x = layer_conv_bias(graph, x, "conv2", 64, same(5, 5), RELU);
    x = layer_max_pool(graph, x, square(2, 2, 0));
    x = layer_dense(graph, x, "fc1", 512, RELU);
    return layer_dense(graph, x, "fc2", layer_classes(graph), LINEAR);
}
