#include "psd/lane/feed_rows.h"

#include <stdlib.h>
#include <string.h>

#include "proto/records.h"

bool feed_rows_begin(struct feed_rows *rows, struct shelf *shelf, uint64_t step)
{
    STAILQ_INIT(&rows->news);
    rows->begun = rows->some;
    if (!rows->some || !shelf)
        return true;
    rows->cut_step = step;
    rows->room = malloc(MAX_RECORDS_BYTES);
    rows->cut = rows->room ? shelf_cut(shelf, (struct cut_options){.step = step}) : NULL;
    return rows->cut != NULL;
}

static bool takes(const struct feed_rows *rows, unsigned bucket_bits, uint64_t hash)
{
    return sections_have(rows->sections, hash_section(hash, bucket_bits));
}

/* The hashes may lie where a worker can write, so each is read once. */
static uint32_t sift(const struct feed_rows *rows, const Pb__Table *table, size_t width,
                     const struct row_term *term, uint64_t *hashes)
{
    unsigned bucket_bits = table_bucket_bits(table);
    float *floats = (float *)(hashes + term->count);
    uint32_t count = 0;
    memcpy(hashes, term->hashes, term->count * sizeof *hashes);
    if (rows->all && width > 0)
        memcpy(floats, term->gradients, term->count * width * sizeof *floats);
    if (rows->all)
        return term->count;
    for (uint32_t i = 0; i < term->count; i++) {
        if (!takes(rows, bucket_bits, hashes[i]))
            continue;
        if (width > 0)
            memcpy(floats + count * width, term->gradients + i * width, width * sizeof *floats);
        hashes[count++] = hashes[i];
    }
    memmove(hashes + count, floats, count * width * sizeof *floats);
    return count;
}

bool feed_rows_add(struct feed_rows *rows, const Pb__CopyRows *header, const struct row_term *term)
{
    const Pb__Table *table = rows->spec->tables[header->table];
    size_t width = header->kind == PB__COPY_ROWS__KIND__LOOKUP ? 0 : table->width;
    size_t row_bytes = sizeof(uint64_t) + width * sizeof(float);
    struct row_news *news = malloc(sizeof *news + term->count * row_bytes);
    if (!news)
        return false;
    *news = (struct row_news){.header = *header};
    if (header->n_tuning > 0)
        news->header.tuning = memcpy(news->tuning.numbers, header->tuning, sizeof news->tuning);
    news->header.weight = term->weight;
    news->header.count = term->count ? sift(rows, table, width, term, news->payload) : 0;
    news->size = news->header.count * row_bytes;
    STAILQ_INSERT_TAIL(&rows->news, news, link);
    return true;
}

bool feed_rows_end_step(struct feed_rows *rows, uint64_t step)
{
    struct row_news *news = calloc(1, sizeof *news);
    if (!news)
        return false;
    news->row_step = step + 1;
    STAILQ_INSERT_TAIL(&rows->news, news, link);
    return true;
}

const struct row_news *feed_rows_next(struct feed_rows *rows)
{
    free(rows->leaving);
    rows->leaving = STAILQ_FIRST(&rows->news);
    if (rows->leaving)
        STAILQ_REMOVE_HEAD(&rows->news, link);
    return rows->leaving;
}

static void sift_block(const struct feed_rows *rows, struct row_block *block)
{
    unsigned bucket_bits = table_bucket_bits(rows->spec->tables[block->table]);
    size_t size = record_bytes(block->floats);
    uint8_t *from = block->records, *to = from, *end = from + block->count * size;
    for (block->count = 0; from < end; from += size) {
        uint64_t hash;
        memcpy(&hash, from, sizeof hash);
        if (takes(rows, bucket_bits, hash)) {
            to = (uint8_t *)memmove(to, from, size) + size;
            block->count++;
        }
    }
}

int feed_rows_send_cut(struct feed_rows *rows, struct channel *channel, struct gather *gather,
                       struct error *error)
{
    struct row_block block = {.records = rows->room};
    Pb__CopyRows header = PB__COPY_ROWS__INIT;
    int result = cut_next(rows->cut, &block, MAX_RECORDS_BYTES, error);
    if (result < 0)
        return -1;
    if (result == 0) {
        cut_close(rows->cut);
        free(rows->room);
        rows->cut = rows->room = NULL;
        header.kind = PB__COPY_ROWS__KIND__NO_MORE;
        header.now = rows->cut_step;
        channel_send(channel, &header.base);
        return 0;
    }
    if (!rows->all)
        sift_block(rows, &block);
    header.kind = PB__COPY_ROWS__KIND__RECORDS;
    header.table = block.table;
    header.count = block.count;
    header.floats = block.floats;
    header.updates = block.updates;
    if (block.count > 0)
        gather_add(gather, block.records, block.count * record_bytes(block.floats));
    channel_send_gather(channel, &header.base, gather);
    return 0;
}

void feed_rows_free(struct feed_rows *rows)
{
    while (feed_rows_next(rows))
        continue;
    cut_close(rows->cut);
    free(rows->room);
    rows->cut = rows->room = NULL;
    rows->begun = false;
}
