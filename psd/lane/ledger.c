#include "psd/lane/ledger.h"

#include <stdio.h>
#include <string.h>

/* A longer gap between two calls of ledger_catch_up() means that this process stood still. That is
 * no worker's fault. */
#define LONGEST_GAP_NS ((uint64_t)3000000000)

/* Then a step can close without some, and whom it waits for is known only afterwards. */
static bool has_backups(const struct ledger *ledger)
{
    return ledger->quota && ledger->enrolled > ledger->quota;
}

static bool owes(const struct ledger *ledger, const struct account *account)
{
    return account->next_step < ledger->next_step;
}

static void charge(const struct ledger *ledger, struct account *account, uint64_t now_ns)
{
    bool awake = now_ns - max_u64(ledger->opened_ns, ledger->caught_up_ns) < LONGEST_GAP_NS;
    if (awake && ledger->open && !ledger->blind && owes(ledger, account))
        account->counts.waited_ns += now_ns - max_u64(ledger->opened_ns, account->charged_ns);
    account->charged_ns = now_ns;
}

/* Divides the wait that the last delivery has ended, of which `alone_ns` came after all others.
 * Returns the part that is the last worker's doing. */
static uint64_t blame(const struct ledger *ledger, struct account *waiter, uint64_t alone_ns)
{
    const struct delivery *last = &ledger->last;
    uint64_t wait_ns = last->at_ns - min_u64(last->at_ns, waiter->began_ns);
    uint64_t slower_ns = last->own_ns - min_u64(last->own_ns, waiter->latest.own_ns);
    /* Nobody falls whole steps behind by chance. */
    uint64_t held_ns = ledger->slack ? wait_ns : min_u64(wait_ns, slower_ns);
    /* That shared memory beats a link says nothing about whose link it is. */
    bool comparable =
        last->way == WAY_MEMORY || (last->way == WAY_NETWORK && waiter->latest.way == WAY_NETWORK);
    alone_ns = comparable ? min_u64(wait_ns - held_ns, alone_ns) : 0;
    waiter->untold.held_ns += held_ns;
    waiter->untold.crossing_ns += last->way == WAY_MEMORY ? 0 : wait_ns - held_ns;
    waiter->untold.alone_ns += alone_ns;
    if (held_ns + alone_ns > 0) {
        waiter->untold.worker = last->worker;
        memcpy(waiter->culprit, last->name, sizeof waiter->culprit);
    }
    return held_ns + alone_ns;
}

static void open_step(struct ledger *ledger, uint64_t next_step, uint64_t now_ns)
{
    ledger->next_step = next_step;
    ledger->open = true;
    ledger->opened_ns = now_ns;
    ledger->owing = ledger->made = 0;
    for (struct account *account = ledger->accounts; account; account = account->next) {
        account->waits = false;
        ledger->owing += owes(ledger, account);
    }
}

/* `last` made the last delivery, or is NULL if the step lacks only what would not have counted. */
static void close_if_delivered(struct ledger *ledger, struct account *last)
{
    if (!ledger->open || (ledger->owing > 0 && (!ledger->quota || ledger->made < ledger->quota)))
        return;
    ledger->open = false;
    uint64_t second_ns = 0, holding_ns = 0;
    for (struct account *account = ledger->accounts; account; account = account->next) {
        account->has_news = true;
        account->waits &= last && account != last;
        second_ns = account->waits ? max_u64(second_ns, account->began_ns) : second_ns;
    }
    for (struct account *account = ledger->accounts; account; account = account->next) {
        if (!account->waits)
            continue;
        if (!ledger->blind)
            holding_ns =
                max_u64(holding_ns, blame(ledger, account, ledger->last.at_ns - second_ns));
        account->began_ns = ledger->last.at_ns;
    }
    if (last)
        last->untold.holding_ns += holding_ns;
    if (last && ledger->ring && ledger->last.at_ns > ledger->opened_ns)
        trace_ring_add(ledger->ring,
                       (struct span){ledger->opened_ns, ledger->last.at_ns, ledger->next_step - 1,
                                     ledger->last.worker, NO_VARIABLE, .lane = ledger->lane,
                                     .kind = SPAN_LANE_WAIT});
}

void ledger_add(struct ledger *ledger, struct account *account, uint32_t worker, const char *name,
                enum way way)
{
    *account = (struct account){
        .next = ledger->accounts,
        .link = &ledger->accounts,
        .latest = {.worker = worker, .way = way},
        .next_step = NEVER,
        .untold = PB__DELAYS__INIT,
    };
    snprintf(account->latest.name, sizeof account->latest.name, "%s", name);
    if (account->next)
        account->next->link = &account->next;
    ledger->accounts = account;
}

void ledger_enroll(struct ledger *ledger, struct account *account, uint64_t first_step)
{
    if (account->next_step != NEVER || first_step == NEVER)
        return;
    if (ledger->enrolled++ == 0) /* the count of steps may begin anew */
        ledger->next_step = min_u64(ledger->next_step, first_step);
    account->next_step = first_step;
    account->charged_ns = ledger->now_ns();
    ledger->owing += owes(ledger, account);
}

void ledger_deliver(struct ledger *ledger, struct account *account, uint64_t step, bool pushed,
                    uint64_t own_ns)
{
    if (step < account->next_step)
        return;
    uint64_t now_ns = ledger->now_ns(), needed = step + 1 - min_u64(step + 1, ledger->slack);
    bool counts = pushed || !has_backups(ledger);
    if (counts && needed > ledger->next_step)
        open_step(ledger, needed, now_ns);
    bool in_time = counts && step + 1 >= ledger->next_step && (ledger->open || ledger->slack);
    account->latest.at_ns = now_ns;
    account->latest.own_ns = own_ns;
    if (in_time) {
        charge(ledger, account, now_ns);
        ledger->last = account->latest;
        ledger->made++;
        account->counts.steps++;
    }
    if (counts && account->began_ns) {
        account->counts.timed_steps++;
        account->counts.step_ns += now_ns - account->began_ns;
    }
    ledger->owing -= owes(ledger, account) && step + 1 >= ledger->next_step;
    account->next_step = step + 1;
    account->began_ns = now_ns;
    account->waits = in_time && needed == ledger->next_step;
    account->has_news |= !in_time;
    close_if_delivered(ledger, in_time ? account : NULL);
}

void ledger_remove(struct ledger *ledger, struct account *account)
{
    bool awaited = !has_backups(ledger);
    *account->link = account->next;
    if (account->next)
        account->next->link = account->link;
    if (account->next_step == NEVER)
        return;
    ledger->last = account->latest;
    ledger->last.at_ns = ledger->now_ns();
    ledger->last.own_ns = NEVER; /* its loop never got there */
    if (awaited)
        charge(ledger, account, ledger->last.at_ns);
    ledger->enrolled--;
    ledger->owing -= owes(ledger, account);
    close_if_delivered(ledger, awaited ? account : NULL);
}

void ledger_release(const struct ledger *ledger, struct account *account)
{
    if (account->began_ns)
        blame(ledger, account, 0);
    account->began_ns = ledger->now_ns();
}

void ledger_catch_up(struct ledger *ledger)
{
    uint64_t now_ns = ledger->now_ns();
    struct account *account = ledger->open && !has_backups(ledger) ? ledger->accounts : NULL;
    for (; account; account = account->next)
        charge(ledger, account, now_ns);
    ledger->caught_up_ns = now_ns;
}

static void raise_to(uint64_t *count, uint64_t value)
{
    *count = max_u64(*count, value);
}

/* Ledgers see the same steps side by side, so the highest of their counts is the worker's. Only
 * bytes add up, and those are handed over. */
void ledger_report(const struct ledger *ledger, struct account *account, uint64_t horizon,
                   Pb__WorkerReport *record)
{
    Pb__WorkerReport *counts = &account->counts;
    record->gradient_bytes += counts->gradient_bytes;
    record->value_bytes += counts->value_bytes;
    counts->gradient_bytes = counts->value_bytes = 0;
    raise_to(&record->late, counts->late);
    raise_to(&record->steps, counts->steps);
    raise_to(&record->waited_ns, counts->waited_ns);
    raise_to(&record->timed_steps, counts->timed_steps);
    raise_to(&record->step_ns, counts->step_ns);
    raise_to(&record->probes, counts->probes);
    raise_to(&record->stale_updates, counts->stale_updates);
    record->mapped |= account->latest.way == WAY_MEMORY;
    uint64_t step =
        ledger->open ? ledger->next_step - 1 : max_u64(account->next_step, ledger->next_step);
    if (step < horizon && step >= account->next_step) {
        record->awaited_step = record->awaited ? min_u64(record->awaited_step, step) : step;
        record->awaited = true;
    }
}

Pb__Delays ledger_tell(struct account *account)
{
    Pb__Delays delays = account->untold;
    if (delays.worker)
        delays.name = account->culprit;
    account->untold = (Pb__Delays)PB__DELAYS__INIT;
    account->has_news = false;
    return delays;
}
