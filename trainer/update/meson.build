update_sources = files(
  'collective.c',
  'courier.c',
  'distributed_replicated.c',
  'method.c',
  'parameter_server.c',
  'placement.c',
  'replicated.c',
  'resident.c',
  'schedule.c',
  'shards.c',
  'update.c',
)
