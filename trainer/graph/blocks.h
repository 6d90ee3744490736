/* Lays out blocks of memory in one arena, so that blocks whose lives overlap never do. */
#pragma once

#include <stddef.h>

#define BLOCK_ALIGNMENT 256

struct block {
    size_t bytes;
    int first, last; /* the times between which it lives, both included */
    size_t offset;   /* the result */
};

/* Sets every offset and *arena_bytes. Returns -1 when out of memory. */
int blocks_place(struct block *blocks, int count, size_t *arena_bytes);
