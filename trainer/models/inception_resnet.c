/* timm's Inception-ResNet v2. */
#include "trainer/models/builders.h"

static int mixed_5b(struct graph *graph, int x)
{
    int parts[4];
    layer_scope(graph, "mixed_5b.");
    parts[0] = layer_unit(graph, x, "branch0", 96, same(1, 1));
    int y = layer_unit(graph, x, "branch1.0", 48, same(1, 1));
    parts[1] = layer_unit(graph, y, "branch1.1", 64, same(5, 5));
    y = layer_unit(graph, x, "branch2.0", 64, same(1, 1));
    y = layer_unit(graph, y, "branch2.1", 96, same(3, 3));
    parts[2] = layer_unit(graph, y, "branch2.2", 96, same(3, 3));
    y = layer_average_pool(graph, x, same(3, 3), false);
    parts[3] = layer_unit(graph, y, "branch3.1", 64, same(1, 1));
    return layer_concat(graph, parts, 4);
}

static int block_35(struct graph *graph, int x)
{
    int parts[3];
    parts[0] = layer_unit(graph, x, "branch0", 32, same(1, 1));
    int y = layer_unit(graph, x, "branch1.0", 32, same(1, 1));
    parts[1] = layer_unit(graph, y, "branch1.1", 32, same(3, 3));
    y = layer_unit(graph, x, "branch2.0", 32, same(1, 1));
    y = layer_unit(graph, y, "branch2.1", 48, same(3, 3));
    parts[2] = layer_unit(graph, y, "branch2.2", 64, same(3, 3));
    return layer_project_add(graph, layer_concat(graph, parts, 3), "conv2d", 0.17F, x, RELU);
}

static int mixed_6a(struct graph *graph, int x)
{
    int parts[3];
    layer_scope(graph, "mixed_6a.");
    parts[0] = layer_unit(graph, x, "branch0", 384, square(3, 2, 0));
    int y = layer_unit(graph, x, "branch1.0", 256, same(1, 1));
    y = layer_unit(graph, y, "branch1.1", 256, same(3, 3));
    parts[1] = layer_unit(graph, y, "branch1.2", 384, square(3, 2, 0));
    parts[2] = layer_max_pool(graph, x, square(3, 2, 0));
    return layer_concat(graph, parts, 3);
}

/* The branches of the blocks at 17x17 and 8x8: a size x size filter split into rows and columns. */
static int split_branches(struct graph *graph, int x, int size, int width)
{
    int parts[2];
    parts[0] = layer_unit(graph, x, "branch0", 192, same(1, 1));
    int y = layer_unit(graph, x, "branch1.0", width, same(1, 1));
    y = layer_unit(graph, y, "branch1.1", width + 32, same(1, size));
    parts[1] = layer_unit(graph, y, "branch1.2", width + 64, same(size, 1));
    return layer_concat(graph, parts, 2);
}

static int mixed_7a(struct graph *graph, int x)
{
    int parts[4];
    layer_scope(graph, "mixed_7a.");
    int y = layer_unit(graph, x, "branch0.0", 256, same(1, 1));
    parts[0] = layer_unit(graph, y, "branch0.1", 384, square(3, 2, 0));
    y = layer_unit(graph, x, "branch1.0", 256, same(1, 1));
    parts[1] = layer_unit(graph, y, "branch1.1", 288, square(3, 2, 0));
    y = layer_unit(graph, x, "branch2.0", 256, same(1, 1));
    y = layer_unit(graph, y, "branch2.1", 288, same(3, 3));
    parts[2] = layer_unit(graph, y, "branch2.2", 320, square(3, 2, 0));
    parts[3] = layer_max_pool(graph, x, square(3, 2, 0));
    return layer_concat(graph, parts, 4);
}

int build_inception_resnet(struct graph *graph, int x, UNUSED int depth)
{
    layer_style(graph, (struct layer_style){.norm_epsilon = 1e-3F});
    x = layer_unit(graph, x, "conv2d_1a", 32, square(3, 2, 0));
    x = layer_unit(graph, x, "conv2d_2a", 32, square(3, 1, 0));
    x = layer_unit(graph, x, "conv2d_2b", 64, same(3, 3));
    x = layer_max_pool(graph, x, square(3, 2, 0));
    x = layer_unit(graph, x, "conv2d_3b", 80, same(1, 1));
    x = layer_unit(graph, x, "conv2d_4a", 192, square(3, 1, 0));
    x = mixed_5b(graph, layer_max_pool(graph, x, square(3, 2, 0)));
    for (int i = 0; i < 10; i++) {
        layer_scope(graph, "repeat.%d.", i);
        x = block_35(graph, x);
    }
    x = mixed_6a(graph, x);
    for (int i = 0; i < 20; i++) {
        layer_scope(graph, "repeat_1.%d.", i);
        x = layer_project_add(graph, split_branches(graph, x, 7, 128), "conv2d", 0.1F, x, RELU);
    }
    x = mixed_7a(graph, x);
    for (int i = 0; i < 9; i++) {
        layer_scope(graph, "repeat_2.%d.", i);
        x = layer_project_add(graph, split_branches(graph, x, 3, 192), "conv2d", 0.2F, x, RELU);
    }
    layer_scope(graph, "block8.");
    x = layer_project_add(graph, split_branches(graph, x, 3, 192), "conv2d", 1, x, LINEAR);
    layer_unscope(graph);
    x = layer_adaptive_pool(graph, layer_unit(graph, x, "conv2d_7b", 1536, same(1, 1)), 1);
    return layer_dense(graph, x, "classif", layer_classes(graph), LINEAR);
}
