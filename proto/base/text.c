#include "proto/base/text.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Returns the size of the character that `bytes` start with, or 0 if they start with none. */
static size_t decode(const unsigned char *bytes, uint32_t *code)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    *code = bytes[0];
    if (*code < 0x80)
        return 1;
    if (*code < 0xC0 || *code > 0xF4)
        return 0;
    size_t size = 2 + (size_t)(*code >= 0xE0) + (size_t)(*code >= 0xF0);
    *code &= 0x7FU >> size;
    for (size_t i = 1; i < size; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        *code = *code << 6 | (bytes[i] & 0x3F);
    }
    bool surrogate = *code >= 0xD800 && *code <= 0xDFFF;
    return *code < smallest[size] || *code > 0x10FFFF || surrogate ? 0 : size;
}

static bool steers(uint32_t code)
{
    return code < ' ' || (code >= 0x7F && code <= 0x9F) || (code >= 0x2028 && code <= 0x202E) ||
           (code >= 0x2066 && code <= 0x2069);
}

void text_clean(char *text)
{
    char *to = text;
    for (const char *from = text; *from;) {
        uint32_t code = 0;
        size_t size = decode((const unsigned char *)from, &code);
        if (size == 0 || steers(code)) {
            *to++ = '?';
        } else {
            memmove(to, from, size);
            to += size;
        }
        from += size ? size : 1;
    }
    *to = '\0';
}

struct shell_word shell_word(const char *text)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
                                "+,-./:@_";
    static const char quote[] = "'\\''";
    struct shell_word word = {""};
    bool quoted = !*text || text[strspn(text, plain)];
    char *to = stpcpy(word.text, quoted ? "'" : "");
    for (; *text && to + sizeof quote + 1 < word.text + sizeof word.text; text++)
        to = *text == '\'' ? stpcpy(to, quote) : mempcpy(to, text, 1);
    *to = quoted ? '\'' : '\0';
    return word;
}
