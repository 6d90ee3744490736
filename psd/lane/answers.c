#include "psd/lane/answers.h"

#include <stdlib.h>
#include <string.h>

/* Up to this size a payload is copied at once, and so waits behind no other. */
#define SMALL_BYTES (4 * KIB)
#define KEPT_BLOCKS 32

struct answer {
    STAILQ_ENTRY(answer) link;
    struct block *block;   /* NULL for a Gone */
    uint32_t size, number; /* a ticket or a rank */
    char texts[];          /* of a Gone */
};

struct block *block_take(struct blocks *blocks, size_t size)
{
    size_t room = size <= SMALL_BYTES && size < blocks->piece_bytes ? size : blocks->piece_bytes;
    struct block *block = room == blocks->piece_bytes ? blocks->free : NULL;
    if (block) {
        blocks->free = block->next_free;
        blocks->free_count--;
    } else if (!(block = malloc(sizeof *block + room))) {
        return NULL;
    }
    *block = (struct block){.holders = 1, .room = (uint32_t)room};
    return block;
}

void block_release(struct blocks *blocks, struct block *block)
{
    if (!block || --block->holders > 0)
        return;
    if (block->room != blocks->piece_bytes || blocks->free_count == KEPT_BLOCKS) {
        free(block);
        return;
    }
    block->next_free = blocks->free;
    blocks->free = block;
    blocks->free_count++;
}

void blocks_free(struct blocks *blocks)
{
    for (struct block *block = blocks->free, *next = NULL; block; block = next) {
        next = block->next_free;
        free(block);
    }
}

void answers_init(struct answers *answers, struct blocks *blocks, struct channel *channel)
{
    *answers = (struct answers){blocks, .channel = channel};
    STAILQ_INIT(&answers->queue);
}

void answers_free(struct answers *answers)
{
    for (struct answer *answer; (answer = STAILQ_FIRST(&answers->queue));) {
        STAILQ_REMOVE_HEAD(&answers->queue, link);
        block_release(answers->blocks, answer->block);
        free(answer);
    }
    block_release(answers->blocks, answers->leaving);
    answers->leaving = NULL;
}

static struct answer *enqueue(struct answers *answers, uint32_t number, size_t text_bytes)
{
    struct answer *answer = calloc(1, sizeof *answer + text_bytes);
    if (answer) {
        answer->number = number;
        STAILQ_INSERT_TAIL(&answers->queue, answer, link);
        channel_wake(answers->channel);
    }
    return answer;
}

bool answers_add(struct answers *answers, const Pb__Outcome *outcome, struct block *block,
                 size_t size)
{
    if (!block || block->room < answers->blocks->piece_bytes) {
        channel_send_copy(answers->channel, &outcome->base, block ? block->bytes : NULL,
                          block ? size : 0);
        return true;
    }
    struct answer *answer = enqueue(answers, outcome->ticket, 0);
    if (answer) {
        answer->block = block;
        answer->size = (uint32_t)size;
        block->holders++;
    }
    return answer != NULL;
}

bool answers_add_gone(struct answers *answers, uint32_t rank, const char *name, const char *reason)
{
    struct answer *answer = enqueue(answers, rank, strlen(name) + strlen(reason) + 2);
    if (answer)
        stpcpy(stpcpy(answer->texts, name) + 1, reason);
    return answer != NULL;
}

bool answers_send(struct answers *answers)
{
    block_release(answers->blocks, answers->leaving);
    answers->leaving = NULL;
    for (struct answer *answer; !answers->leaving && (answer = STAILQ_FIRST(&answers->queue));) {
        STAILQ_REMOVE_HEAD(&answers->queue, link);
        if ((answers->leaving = answer->block)) {
            Pb__Outcome outcome = PB__OUTCOME__INIT;
            outcome.ticket = answer->number;
            answers->gather.count = answers->gather.size = 0;
            gather_add(&answers->gather, answer->block->bytes, answer->size);
            channel_send_gather(answers->channel, &outcome.base, &answers->gather);
        } else {
            Pb__Gone gone = PB__GONE__INIT;
            gone.rank = answer->number;
            gone.name = answer->texts;
            gone.reason = strchr(answer->texts, '\0') + 1;
            channel_send(answers->channel, &gone.base);
        }
        free(answer);
    }
    return answers->leaving != NULL;
}
