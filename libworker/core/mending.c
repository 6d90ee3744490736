#include "libworker/core/mending.h"

void mending_resume(struct mending *mending, struct control *control)
{
    const struct controls *controls = mending->controls;
    const struct shard_set *shards = &controls->shards;
    Pb__Attach attach = PB__ATTACH__INIT;
    attach.stamp = controls->member->stamp;
    attach.worker = controls->member->worker;
    attach.stores = controls->config->stores;
    attach.resumes = true;
    attach.received = mending->requests->now.received;
    attach.barrier = shard_set_has_open_barrier(shards) && control->remote.index > 0
                         ? shards->barrier.serial - 1
                         : shards->barrier.serial;
    attach.roster = shards->roster;
    channel_send(control->remote.channel, &attach.base);
}

void mending_finish(struct mending *mending, struct control *control)
{
    control_note_mended(control);
    if (control->remote.index == 0)
        requests_ask_again(mending->requests);
    else
        shard_set_repeat_news(&mending->controls->shards, &control->remote);
    leaving_repeat_end(mending->leaving);
    links_renew(mending->links, control);
}
