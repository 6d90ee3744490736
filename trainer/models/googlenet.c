/* torchvision's GoogLeNet, without the auxiliary heads. */
#include "trainer/models/builders.h"

struct module {
    const char *name;
    int single, first_narrow, first_wide, second_narrow, second_wide, pooled; /* channels */
    int then_pool; /* the size of the max pool behind it, or 0 */
};

static const struct module modules[] = {
    {"3a", 64, 96, 128, 16, 32, 32, 0},     {"3b", 128, 128, 192, 32, 96, 64, 3},
    {"4a", 192, 96, 208, 16, 48, 64, 0},    {"4b", 160, 112, 224, 24, 64, 64, 0},
    {"4c", 128, 128, 256, 24, 64, 64, 0},   {"4d", 112, 144, 288, 32, 64, 64, 0},
    {"4e", 256, 160, 320, 32, 128, 128, 2}, {"5a", 256, 160, 320, 32, 128, 128, 0},
    {"5b", 384, 192, 384, 48, 128, 128, 0},
};

static int inception(struct graph *graph, int x, const struct module *module)
{
    int parts[4];
    layer_scope(graph, "inception%s.", module->name);
    parts[0] = layer_unit(graph, x, "branch1", module->single, same(1, 1));
    parts[1] = layer_unit(graph, x, "branch2.0", module->first_narrow, same(1, 1));
    parts[1] = layer_unit(graph, parts[1], "branch2.1", module->first_wide, same(3, 3));
    parts[2] = layer_unit(graph, x, "branch3.0", module->second_narrow, same(1, 1));
    parts[2] = layer_unit(graph, parts[2], "branch3.1", module->second_wide, same(3, 3));
    parts[3] = layer_max_pool(graph, x, same(3, 3));
    parts[3] = layer_unit(graph, parts[3], "branch4.1", module->pooled, same(1, 1));
    x = layer_concat(graph, parts, 4);
    return module->then_pool ? layer_max_pool_ceil(graph, x, square(module->then_pool, 2, 0)) : x;
}

int build_googlenet(struct graph *graph, int x, UNUSED int depth)
{
    layer_style(graph, (struct layer_style){.conv_deviation = 0.01F,
                                            .dense_deviation = 0.01F,
                                            .norm_epsilon = 1e-3F});
    x = layer_unit(graph, x, "conv1", 64, square(7, 2, 3));
    x = layer_max_pool_ceil(graph, x, square(3, 2, 0));
    x = layer_unit(graph, x, "conv2", 64, same(1, 1));
    x = layer_unit(graph, x, "conv3", 192, same(3, 3));
    x = layer_max_pool_ceil(graph, x, square(3, 2, 0));
    for (size_t i = 0; i < COUNT_OF(modules); i++)
        x = inception(graph, x, &modules[i]);
    layer_unscope(graph);
    x = layer_dropout(graph, layer_adaptive_pool(graph, x, 1), 0.2F);
    return layer_dense(graph, x, "fc", layer_classes(graph), LINEAR);
}
