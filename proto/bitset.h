/* A set of small numbers that yields its lowest first: the send queue of chunks. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#include "proto/base/util.h"

struct bitset {
    uint64_t *words;
    uint32_t count;      /* of members */
    uint32_t first_word; /* no earlier word has one */
};

static inline bool bitset_init(struct bitset *set, uint32_t capacity)
{
    *set = (struct bitset){.words = calloc(capacity / 64 + 1, sizeof *set->words)};
    return set->words != NULL;
}

static inline void bitset_free(struct bitset *set)
{
    free(set->words);
    *set = (struct bitset){0};
}

static inline void bitset_add(struct bitset *set, uint32_t number)
{
    uint64_t bit = (uint64_t)1 << (number % 64);
    if (set->count == 0 || number / 64 < set->first_word)
        set->first_word = number / 64;
    set->count += !(set->words[number / 64] & bit);
    set->words[number / 64] |= bit;
}

/* The set must not be empty. */
static inline uint32_t bitset_lowest(struct bitset *set)
{
    while (set->words[set->first_word] == 0)
        set->first_word++;
    return set->first_word * 64 + (uint32_t)__builtin_ctzll(set->words[set->first_word]);
}

static inline uint32_t bitset_pop(struct bitset *set)
{
    uint32_t lowest = bitset_lowest(set);
    set->words[set->first_word] &= set->words[set->first_word] - 1;
    set->count--;
    return lowest;
}

/* Returns whether it was a member. */
static inline bool bitset_remove(struct bitset *set, uint32_t number)
{
    uint64_t bit = set->words[number / 64] & (uint64_t)1 << (number % 64);
    set->words[number / 64] &= ~bit;
    set->count -= bit != 0;
    return bit != 0;
}
