#include "libworker/core/requests.h"

void requests_ask(struct requests *requests, bool flushed)
{
    struct conversation *now = &requests->now;
    if (!now->asked && !now->has_last)
        now->asked = now->ask_due = requests->config->host->needs_poll = true;
    if (flushed && !now->flush_told)
        now->flush_told = now->flush_due = requests->config->host->needs_poll = true;
}

void requests_ask_again(struct requests *requests)
{
    struct conversation *now = &requests->now;
    now->ask_due = now->asked && !now->has_next && !now->has_last;
    now->flush_due = now->ask_due && now->flush_told;
    now->halts = false;
}

void requests_note_halt(struct requests *requests, bool halts)
{
    requests->config->host->progressed |= halts && !requests->now.halts;
    requests->now.halts = halts;
}

void requests_note_set(struct requests *requests)
{
    requests->now.has_set = true;
}

void requests_note_broken(struct requests *requests, int64_t variable)
{
    requests->broken = (Pb__Broken)PB__BROKEN__INIT;
    requests->broken.step = requests->token.step;
    requests->broken.variable = (uint32_t)(variable + 1);
    requests->broken_due = requests->config->host->needs_poll = true;
}

void requests_send(struct requests *requests)
{
    struct conversation *now = &requests->now;
    const struct remote *queue = requests->controls->shards.by_index[0];
    if (queue->resuming)
        return;
    if (requests->broken_due)
        channel_send(queue->channel, &requests->broken.base);
    /* What it has set is newer than the job's initial checkpoint. */
    if (now->ask_due && now->has_set && queue->checkpoint_dir[0] &&
        !spec_is_in_values(requests->config->spec)) {
        Pb__Want want = PB__WANT__INIT;
        want.persist = true;
        channel_send(queue->channel, &want.base);
        now->has_set = false;
    }
    if (now->ask_due) {
        Pb__Ask ask = PB__ASK__INIT;
        ask.flushed = now->flush_due;
        ask.own_ns = requests->causes->own_ns;
        channel_send(queue->channel, &ask.base);
    } else if (now->flush_due) {
        channel_send(queue->channel, &((Pb__Flushed)PB__FLUSHED__INIT).base);
    }
    requests->broken_due = now->ask_due = now->flush_due = false;
}

int requests_receive_token(struct requests *requests, const struct frame *frame,
                           struct error *error)
{
    struct conversation *now = &requests->now;
    const Pb__Token *token = frame->header;
    if (!now->asked || now->has_next || token->samples > requests->config->samples ||
        token->rank >= token->world || token->world > MAX_WORKERS ||
        (token->step | token->end_position | token->position) >= MAX_COUNTER - 1 ||
        (!requests->config->spec->async && token->step < now->used))
        return frame_unexpected(frame, error);
    now->next = *token;
    now->next.base = (ProtobufCMessage){0};
    now->next.delays = NULL;
    now->has_next = true;
    now->received = token->step + 1;
    causes_note_queue(requests->causes, token->delays);
    return 0;
}

void requests_note_last(struct requests *requests, struct point last, bool store)
{
    requests->store_last = store;
    requests->last = last;
    requests->now.has_last = true;
}

void requests_take_token(struct requests *requests)
{
    struct conversation *now = &requests->now;
    now->asked = now->has_next = now->flush_told = false;
    requests->token = now->next;
    point_raise(&now->named, now->next.step, now->next.position);
}

void requests_observe(struct requests *requests, uint64_t step, uint64_t position)
{
    requests->token = (Pb__Token){.step = step, .world = 1, .position = position};
}

void requests_use_token(struct requests *requests)
{
    struct conversation *now = &requests->now;
    requests->contributed |= now->used > 0 && now->used != requests->token.step + 1;
    now->used = requests->token.step + 1;
    point_raise(&now->named, now->used, requests->token.end_position);
}

void requests_forget(struct requests *requests)
{
    requests->now = (struct conversation){0};
}
