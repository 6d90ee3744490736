/* The changes that a charter can undergo. They work on a draft, which is a copy of the charter with
 * the next epoch. */
#pragma once

#include "proto/charter.h"

struct draft {
    Pb__Charter *charter;
    bool changed;
    bool spoilt; /* memory ran out */
};

/* ---- Members. Each change calls off all moves. */

void draft_admit(struct draft *draft, const Pb__Member *member);
void draft_drain(struct draft *draft, uint64_t id, bool draining);

/* Its copies take over. With `expected`, a shard that starts at its address is invited back. */
void draft_dismiss(struct draft *draft, uint64_t id, bool expected);

/* Says of a dismissed member that it was not lost. Not all of the others may have heard it go. */
void draft_excuse(struct draft *draft, uint64_t id);

/* Gives the parts that wait for this address to the members. */
void draft_forsake(struct draft *draft, const char *address);

/* ---- Jobs */

/* Evenly over the members that are not draining. */
void draft_place(struct draft *draft, const char *name);
void draft_unplace(struct draft *draft, Pb__Placement *placement);
void draft_drop_copy(struct draft *draft, Pb__Placement *placement, uint32_t part, const char *why);

/* Gives each part that has none a copy where it lies, and says whether there was any. That needs
 * less memory than a move, but the part stands still while it is copied. */
bool draft_add_copies(struct draft *draft, Pb__Placement *placement);

/* A move goes to the placement that draft_place() would give. `why` may be NULL. */
void draft_begin_move(struct draft *draft, Pb__Placement *placement);
void draft_cancel_move(struct draft *draft, Pb__Placement *placement, const char *why);

/* `start` has the last four fields of the placement as they are to be. */
void draft_commit_move(struct draft *draft, Pb__Placement *placement, const Pb__Placement *start);

/* ---- Questions */

bool placement_is_even(const Pb__Charter *charter, const Pb__Placement *placement);
const Pb__Holders *placement_find_vacancy(const Pb__Placement *placement);
bool charter_excuses(const Pb__Charter *charter, uint64_t id);
bool charter_employs(const Pb__Charter *charter, uint64_t id);
bool charter_awaits(const Pb__Charter *charter, const char *address); /* a member, or a vacancy */
uint32_t charter_count_active(const Pb__Charter *charter);

/* 2 on different machines, 1 in different network namespaces of one, and else 0. */
unsigned member_distance(const Pb__Member *a, const Pb__Member *b);
