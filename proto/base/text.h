/* Text that came from a peer or a file may be any bytes. */
#pragma once

/* Leaves valid UTF-8 that cannot steer a terminal, in place. A '?' stands for each byte that is no
 * part of a character, and for each control character, line separator and change of direction. */
void text_clean(char *text);

struct shell_word {
    char text[512];
};

/* The text as one word of a command that a user may paste: in quotes, if it needs them. */
struct shell_word shell_word(const char *text);
