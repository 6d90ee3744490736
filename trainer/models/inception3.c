/* torchvision's Inception v3, without the auxiliary head. */
#include "trainer/models/builders.h"

static int pooled(struct graph *graph, int x, int channels)
{
    x = layer_average_pool(graph, x, same(3, 3), true);
    return layer_unit(graph, x, "branch_pool", channels, same(1, 1));
}

static int double_3x3(struct graph *graph, int x, struct window last)
{
    x = layer_unit(graph, x, "branch3x3dbl_1", 64, same(1, 1));
    x = layer_unit(graph, x, "branch3x3dbl_2", 96, same(3, 3));
    return layer_unit(graph, x, "branch3x3dbl_3", 96, last);
}

static int module_35(struct graph *graph, int x, const char *name, int pool_channels)
{
    int parts[4];
    layer_scope(graph, "%s.", name);
    parts[0] = layer_unit(graph, x, "branch1x1", 64, same(1, 1));
    parts[1] = layer_unit(graph, x, "branch5x5_1", 48, same(1, 1));
    parts[1] = layer_unit(graph, parts[1], "branch5x5_2", 64, same(5, 5));
    parts[2] = double_3x3(graph, x, same(3, 3));
    parts[3] = pooled(graph, x, pool_channels);
    return layer_concat(graph, parts, 4);
}

static int reduce_to_17(struct graph *graph, int x)
{
    int parts[3];
    layer_scope(graph, "Mixed_6a.");
    parts[0] = layer_unit(graph, x, "branch3x3", 384, square(3, 2, 0));
    parts[1] = double_3x3(graph, x, square(3, 2, 0));
    parts[2] = layer_max_pool(graph, x, square(3, 2, 0));
    return layer_concat(graph, parts, 3);
}

static int module_17(struct graph *graph, int x, const char *name, int width)
{
    int parts[4];
    layer_scope(graph, "%s.", name);
    parts[0] = layer_unit(graph, x, "branch1x1", 192, same(1, 1));
    int y = layer_unit(graph, x, "branch7x7_1", width, same(1, 1));
    y = layer_unit(graph, y, "branch7x7_2", width, same(1, 7));
    parts[1] = layer_unit(graph, y, "branch7x7_3", 192, same(7, 1));
    y = layer_unit(graph, x, "branch7x7dbl_1", width, same(1, 1));
    y = layer_unit(graph, y, "branch7x7dbl_2", width, same(7, 1));
    y = layer_unit(graph, y, "branch7x7dbl_3", width, same(1, 7));
    y = layer_unit(graph, y, "branch7x7dbl_4", width, same(7, 1));
    parts[2] = layer_unit(graph, y, "branch7x7dbl_5", 192, same(1, 7));
    parts[3] = pooled(graph, x, 192);
    return layer_concat(graph, parts, 4);
}

static int reduce_to_8(struct graph *graph, int x)
{
    int parts[3];
    layer_scope(graph, "Mixed_7a.");
    int y = layer_unit(graph, x, "branch3x3_1", 192, same(1, 1));
    parts[0] = layer_unit(graph, y, "branch3x3_2", 320, square(3, 2, 0));
    y = layer_unit(graph, x, "branch7x7x3_1", 192, same(1, 1));
    y = layer_unit(graph, y, "branch7x7x3_2", 192, same(1, 7));
    y = layer_unit(graph, y, "branch7x7x3_3", 192, same(7, 1));
    parts[1] = layer_unit(graph, y, "branch7x7x3_4", 192, square(3, 2, 0));
    parts[2] = layer_max_pool(graph, x, square(3, 2, 0));
    return layer_concat(graph, parts, 3);
}

static int module_8(struct graph *graph, int x, const char *name)
{
    int parts[6];
    layer_scope(graph, "%s.", name);
    parts[0] = layer_unit(graph, x, "branch1x1", 320, same(1, 1));
    int y = layer_unit(graph, x, "branch3x3_1", 384, same(1, 1));
    parts[1] = layer_unit(graph, y, "branch3x3_2a", 384, same(1, 3));
    parts[2] = layer_unit(graph, y, "branch3x3_2b", 384, same(3, 1));
    y = layer_unit(graph, x, "branch3x3dbl_1", 448, same(1, 1));
    y = layer_unit(graph, y, "branch3x3dbl_2", 384, same(3, 3));
    parts[3] = layer_unit(graph, y, "branch3x3dbl_3a", 384, same(1, 3));
    parts[4] = layer_unit(graph, y, "branch3x3dbl_3b", 384, same(3, 1));
    parts[5] = pooled(graph, x, 192);
    return layer_concat(graph, parts, 6);
}

int build_inception3(struct graph *graph, int x, UNUSED int depth)
{
    layer_style(graph, (struct layer_style){
                           .conv_deviation = 0.1F, .dense_deviation = 0.1F, .norm_epsilon = 1e-3F});
    x = layer_unit(graph, x, "Conv2d_1a_3x3", 32, square(3, 2, 0));
    x = layer_unit(graph, x, "Conv2d_2a_3x3", 32, square(3, 1, 0));
    x = layer_unit(graph, x, "Conv2d_2b_3x3", 64, same(3, 3));
    x = layer_max_pool(graph, x, square(3, 2, 0));
    x = layer_unit(graph, x, "Conv2d_3b_1x1", 80, same(1, 1));
    x = layer_unit(graph, x, "Conv2d_4a_3x3", 192, square(3, 1, 0));
    x = layer_max_pool(graph, x, square(3, 2, 0));
    x = module_35(graph, x, "Mixed_5b", 32);
    x = module_35(graph, x, "Mixed_5c", 64);
    x = module_35(graph, x, "Mixed_5d", 64);
    x = reduce_to_17(graph, x);
    x = module_17(graph, x, "Mixed_6b", 128);
    x = module_17(graph, x, "Mixed_6c", 160);
    x = module_17(graph, x, "Mixed_6d", 160);
    x = module_17(graph, x, "Mixed_6e", 192);
    x = reduce_to_8(graph, x);
    x = module_8(graph, x, "Mixed_7b");
    x = module_8(graph, x, "Mixed_7c");
    layer_unscope(graph);
    x = layer_dropout(graph, layer_adaptive_pool(graph, x, 1), 0.5F);
    return layer_dense(graph, x, "fc", layer_classes(graph), LINEAR);
}
