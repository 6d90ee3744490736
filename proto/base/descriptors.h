#pragma once

/* Fills each of the descriptors 0 to 2 that is closed with one that fails as a closed one does.
 * Otherwise the next socket or arena would take that number, and get what the program prints. */
void reserve_standard_descriptors(void);
