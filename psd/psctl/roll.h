/* What the members of a set say of it. psctl asks the addresses that it was given, and then every
 * member that it hears of, again and again. Nothing here waits. */
#pragma once

#include "proto/charter.h"
#include "proto/net/net.h"

#define ROLL_TICK_MS (MIN_TIMEOUT_MS / 4)
#define GREETING_TIMEOUT_MS 5000

/* Whoever is at one address. */
struct informant {
    struct informant *next;
    struct roll *roll;
    struct address address;
    bool listed; /* and so it is asked even if it is no member */

    struct channel *channel;
    bool open;
    bool expected; /* an answer */
    uint64_t asked_ms;

    /* Of the connection that is open. */
    Pb__SetReport *report;
    Pb__Charter *charter; /* of that, with addresses for this host; NULL if it has none */
    Pb__JobReports *list; /* if the roll wants them */

    struct error loss; /* why the last one ended */
    bool spoke;        /* a psd has ended it, */
    bool exited;       /* in good order */
};

/* The user sets the first three, and zeros the rest. */
struct roll {
    struct net *net;
    struct secret *secret;
    bool wants_lists; /* of jobs */

    struct informant *informants;
    Pb__Charter *charter; /* the newest that is awake, or NULL */
    bool whole;           /* a Route's has only one job, and no absent members */
    uint64_t now_ms;
};

#define EACH_INFORMANT(informant, roll)                                                            \
    for (struct informant * (informant) = (roll)->informants; (informant);                         \
         (informant) = (informant)->next)

/* Starts to ask there, unless it does. NULL when out of memory. */
struct informant *roll_list(struct roll *roll, const char *address);

/* Takes a charter, and asks its members. */
void roll_note(struct roll *roll, Pb__Charter *charter, bool whole);

/* Every ROLL_TICK_MS. */
void roll_tick(struct roll *roll);

/* Lets go of the charter, whose members are still asked. */
void roll_forget(struct roll *roll);

/* It must have a `report`, and no answer be `expected`. */
void informant_ask(struct informant *informant, Pb__Survey survey);

/* Whether a member has yet to answer or fail. Without a charter, whether anybody has. */
bool roll_is_expecting(const struct roll *roll);

/* One that speaks for that member, or else the one at its address. May be NULL. */
struct informant *roll_find(const struct roll *roll, const Pb__Member *member);

/* Whether it has answered as a member of the roll's charter. */
bool informant_is_member(const struct informant *informant);

/* The first such, or NULL. */
struct informant *roll_any_member(const struct roll *roll);

/* For how long no member that answers has heard from that one. */
uint64_t roll_silence_ms(const struct roll *roll, uint64_t member);

/* A member that the others do not hear, and have yet to give up. May be NULL. */
const Pb__Member *roll_find_silent(const struct roll *roll);

/* How long to wait for a greeting from that member, or from a stranger for 0. */
uint32_t roll_patience_ms(const struct roll *roll, uint64_t member);

/* Why the set cannot go on, as some member says. NULL if none does. */
const char *roll_trouble(const struct roll *roll);

/* After net_free(). */
void roll_free(struct roll *roll);
