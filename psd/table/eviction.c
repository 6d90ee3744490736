#include "psd/table/eviction.h"

#include "psd/table/spill.h"

enum {
    ROW_BATCH = 32,      /* a bucket loses this fraction of its share at once, and so rarely */
    CANDIDATE_BATCH = 8, /* the same */
    CANDIDATES_A_ROW = 4,
    FEWEST_CANDIDATES = 1024,
    BINS = 256,
};

struct ageing {
    struct rack *rack;
    uint32_t oldest;
};

static enum verdict evict(struct rack *rack, uint64_t place, const struct entry *entry)
{
    rack->counts.evicted += !entry_is_candidate(entry);
    rack_release(rack, place, entry);
    return ENTRY_DROP;
}

static enum verdict drop_if_old(void *context, uint64_t place, struct entry *entry)
{
    const struct ageing *ageing = context;
    return entry->step < ageing->oldest ? evict(ageing->rack, place, entry) : ENTRY_KEEP;
}

/* An entry goes only after the record that it hides, which would otherwise come back. */
static void sweep_attic(struct ageing *ageing, uint64_t budget)
{
    struct rack *rack = ageing->rack;
    const uint64_t turn =
        min_u64(rack_batch(rack).count, rack->counts.rows + rack->counts.candidates + 1);
    for (rack->sweep_debt += budget; rack->sweep_debt >= turn;) {
        rack->sweep_debt -= turn;
        struct range swept = spill_sweep(rack, ageing->oldest);
        index_walk(&rack->index, &swept, UINT64_MAX, drop_if_old, ageing);
        if (rack->unswept_cold.done)
            rack->sweep_debt = 0;
    }
}

void evict_old(struct rack *rack, uint64_t step, uint64_t budget)
{
    struct ageing ageing = {rack, rack_oldest(rack, step)};
    if (rack->spilled && (ageing.oldest > 0 || rack->max_rows)) {
        sweep_attic(&ageing, budget);
    } else if (ageing.oldest > 0) {
        if (rack->unswept.done)
            rack->unswept = ALL_PLACES;
        index_walk(&rack->index, &rack->unswept, budget, drop_if_old, &ageing);
    }
}

static struct range bucket_range(const struct rack *rack, uint64_t place)
{
    uint64_t rest = UINT64_MAX >> rack->bucket_bits;
    return (struct range){place & ~rest, place | rest, false};
}

/* Finds the `wanted` lowest ranks with no memory but its own: each pass sorts those from `low` to
 * `high` into bins, and the next looks only at the bin in which the last of them lies. */
struct selection {
    struct rack *rack;
    bool candidates;
    uint64_t low, high, wanted; /* those below `low` are chosen, and `wanted` more */
    unsigned shift;
    struct bin {
        uint64_t count, low, high;
    } bins[BINS];
};

static enum verdict sort_into_bin(void *context, uint64_t place UNUSED, struct entry *entry)
{
    struct selection *s = context;
    uint64_t rank = entry_rank(entry);
    if (entry_is_candidate(entry) == s->candidates && rank >= s->low && rank <= s->high) {
        struct bin *bin = &s->bins[(rank - s->low) >> s->shift];
        bin->low = bin->count++ ? min_u64(bin->low, rank) : rank;
        bin->high = max_u64(bin->high, rank);
    }
    return ENTRY_KEEP;
}

static enum verdict drop_if_chosen(void *context, uint64_t place, struct entry *entry)
{
    struct selection *s = context;
    uint64_t rank = entry_rank(entry);
    if (entry_is_candidate(entry) != s->candidates || rank > s->low ||
        (rank == s->low && s->wanted == 0))
        return ENTRY_KEEP;
    s->wanted -= rank == s->low;
    return evict(s->rack, place, entry);
}

static void evict_lowest(struct rack *rack, struct range bucket, bool candidates, uint64_t count)
{
    struct selection s = {rack, candidates, .wanted = count};
    s.high = (candidates ? 0 : (uint64_t)MAX_USES << 32) | UINT32_MAX;
    while (s.low < s.high) {
        for (s.shift = 0; (s.high - s.low) >> s.shift >= BINS;)
            s.shift++;
        for (size_t i = 0; i < BINS; i++)
            s.bins[i] = (struct bin){0};
        struct range range = bucket;
        index_walk(&rack->index, &range, UINT64_MAX, sort_into_bin, &s);
        const struct bin *bin = s.bins;
        for (; bin->count < s.wanted; bin++)
            s.wanted -= bin->count;
        s.low = bin->low;
        s.high = bin->high;
    }
    index_walk(&rack->index, &bucket, UINT64_MAX, drop_if_chosen, &s);
}

void evict_surplus(struct rack *rack, uint64_t step, const uint8_t *sections)
{
    if (!rack->max_rows || !rack->crowded || !rack_count_buckets(rack))
        return;
    rack->crowded = false;
    const unsigned bits = rack->bucket_bits;
    const uint64_t least = rack->max_rows >> bits, larger = rack->max_rows - (least << bits);
    const uint64_t most_candidates = max_u64(CANDIDATES_A_ROW * least, FEWEST_CANDIDATES);
    struct ageing ageing = {rack, rack_oldest(rack, step)};
    for (uint64_t i = 0; i < 1U << bits; i++) {
        const struct bucket *bucket = &rack->buckets[i];
        if (bucket->rows <= least && bucket->candidates <= most_candidates)
            continue;
        const struct range all = bucket_range(rack, i << 1 << (63 - bits));
        uint64_t hash = hash_of_place(all.first, bits);
        if (sections && !sections_have(sections, hash_section(hash, bits))) {
            rack->crowded = true;
            continue;
        }
        uint64_t share = least + (hash_bucket(hash, bits) < larger);
        if (ageing.oldest > 0 && (bucket->rows > share || bucket->candidates > most_candidates)) {
            struct range range = all;
            index_walk(&rack->index, &range, UINT64_MAX, drop_if_old, &ageing);
        }
        if (bucket->rows > share)
            evict_lowest(rack, all, false, bucket->rows - share + share / ROW_BATCH);
        if (bucket->candidates > most_candidates)
            evict_lowest(rack, all, true,
                         bucket->candidates - most_candidates + most_candidates / CANDIDATE_BATCH);
    }
}

static enum verdict drop_any(void *rack, uint64_t place, struct entry *entry)
{
    rack_release(rack, place, entry);
    return ENTRY_DROP;
}

void evict_bucket(struct rack *rack, uint64_t place)
{
    struct range range = bucket_range(rack, place);
    index_walk(&rack->index, &range, UINT64_MAX, drop_any, rack);
}
