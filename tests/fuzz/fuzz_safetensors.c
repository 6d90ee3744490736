/* libFuzzer target: whatever the reader accepts must lie wholly inside its input. */
#include <stdlib.h>
#include <string.h>

#include "proto/base/safetensors.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static void read_all(const uint8_t *bytes, size_t size)
{
    struct error error;
    struct safetensors *file = safetensors_parse(bytes, size, &error);
    for (size_t i = 0; file && i < safetensors_count(file); i++) {
        const struct stored_tensor *tensor = safetensors_at(file, i);
        const uint8_t *data = tensor->data;
        if (safetensors_find(file, tensor->name) != tensor || data < bytes || data > bytes + size ||
            stored_tensor_bytes(tensor) > (size_t)(bytes + size - data))
            abort();
        float *floats = malloc(stored_tensor_count(tensor) * sizeof *floats + 1);
        if (floats)
            stored_tensor_to_floats(tensor, floats, &error);
        free(floats);
        safetensors_metadata(file, tensor->name);
    }
    safetensors_close(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    read_all(bytes, size);

    /* Few mutations keep the header's length right, so also try the input with it mended. */
    const uint8_t *end = size > 8 ? memrchr(bytes + 8, '}', size - 8) : NULL;
    uint8_t *mended = end ? malloc(size) : NULL;
    if (mended) {
        memcpy(mended, bytes, size);
        memcpy(mended, &(uint64_t){(uint64_t)(end + 1 - bytes) - 8}, 8);
        read_all(mended, size);
        free(mended);
    }
    return 0;
}
