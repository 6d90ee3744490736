/* Gives another shard the files of one part of a checkpoint, as far as it lacks them. */
#pragma once

#include "proto/net/net.h"
#include "psd/store/bundle.h"

/* What it points to stays until `done`. */
struct deposit_order {
    struct net *net;
    struct secret *secret;
    uint32_t timeout_ms;
    const struct log *log;
    const char *address, *name;
    struct folder folder;
    struct bundle bundle;
    bool spare; /* as in Deposit */

    /* On the loop. `failure` is NULL once the other shard has stored and listed them. */
    void (*done)(void *context, const char *failure);
    void *context;
};

/* `done` follows, unless this fails. */
int depositor_start(const struct deposit_order *order, struct error *error);
