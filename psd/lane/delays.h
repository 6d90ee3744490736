#ifndef PSD_LANE_DELAYS_H
#define PSD_LANE_DELAYS_H

#include "psd/lane/waits.h"

struct peer;

void delays_attach(struct peer *peer, const char *name);

/* The peer has delivered the lane's newest step in time, or leaves while it owes that. */
void delays_note_delivery(struct peer *peer, bool leaves);

/* Returns `room` filled in, or NULL if there is nothing to tell. */
Pb__Delays *delays_of_peer(struct peer *peer, Pb__Delays *room);

#endif
