/* Which entries a rack loses: those that are too old, and those over a bucket's share of max_rows.
 */
#pragma once

#include "psd/table/rack.h"

/* Frees what is too old at `step` among the next `budget` entries, going round the rack. In
 * the attic it also frees the records of evicted rows. */
void evict_old(struct rack *rack, uint64_t step, uint64_t budget);

/* After an update: brings every bucket within its share. */
void evict_surplus(struct rack *rack, uint64_t step, const uint8_t *sections);

/* Empties the bucket of this place. */
void evict_bucket(struct rack *rack, uint64_t place);
