#include "trainer/data/image.h"

#include <string.h>

enum {
    MAX_MEGAPIXELS = 128
};

extern const struct codec jpeg_codec, png_codec;

static const struct codec *codec_of(const uint8_t *bytes, size_t size)
{
    static const struct codec *const codecs[] = {&jpeg_codec, &png_codec};
    for (size_t i = 0; i < COUNT_OF(codecs); i++) {
        size_t length = strlen(codecs[i]->magic);
        if (size >= length && memcmp(bytes, codecs[i]->magic, length) == 0)
            return codecs[i];
    }
    return NULL;
}

bool image_recognised(const uint8_t *bytes, size_t size)
{
    return codec_of(bytes, size) != NULL;
}

int image_read_header(const uint8_t *bytes, size_t size, struct image_header *header,
                      struct error *error)
{
    const struct codec *codec = codec_of(bytes, size);
    if (!codec)
        return error_set(error, size == 0 ? "it is empty" : "it is neither JPEG nor PNG");
    if (codec->read_header(bytes, size, header, error) < 0)
        return -1;
    if ((int64_t)header->width * header->height > MAX_MEGAPIXELS * INT64_C(1000000))
        return error_set(error, "it declares %dx%d pixels, over the limit of %d million",
                         header->width, header->height, MAX_MEGAPIXELS);
    return 0;
}

int image_decode(const uint8_t *bytes, size_t size, struct view *view, struct buffer *buffer,
                 struct picture *picture, struct error *error)
{
    return codec_of(bytes, size)->decode(bytes, size, view, buffer, picture, error);
}
