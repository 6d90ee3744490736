lane_sources = files(
  'delays.c',
  'lane.c',
  'pace.c',
  'pool.c',
  'slot.c',
  'trace_ring.c',
  'tracing.c',
  'transfers.c',
  'waits.c',
)
