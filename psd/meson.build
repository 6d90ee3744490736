# The daemon.
subdir('optimizer')
subdir('table')
subdir('store')

subdir('lane')
subdir('job')

core_lib = static_library(
  'core',
  lane_sources,
  job_sources,
  files('set/amend.c', 'set/council.c', 'set/mesh.c', 'set/set.c', 'set/wishes.c', 'set/words.c'),
  files('shard/arrivals.c', 'shard/estate.c', 'shard/guests.c', 'shard/posts.c', 'shard/shard.c'),
  files('shard/steward.c', 'shard/survey.c', 'shard/table.c', 'store/catalog.c'),
  dependencies: [proto_dep, optimizer_dep, rows_dep],
)
core_dep = declare_dependency(link_with: core_lib, dependencies: [proto_dep, optimizer_dep, rows_dep])

server_lib = static_library(
  'server',
  files('courier.c', 'depositor.c', 'depository.c', 'disk.c', 'server.c'),
  dependencies: [core_dep, net_dep, checkpoint_dep],
)
server_dep = declare_dependency(link_with: server_lib, dependencies: [core_dep, net_dep, checkpoint_dep])

cold_store_lib = static_library('cold_store', files('cold_block.c', 'cold_store.c'), dependencies: [base_dep, lmdb_dep])
cold_store_dep = declare_dependency(link_with: cold_store_lib, dependencies: [base_dep, lmdb_dep])

programs += executable(
  'psd',
  files('machine.c', 'main.c', 'systemd.c'),
  files('metrics/exporter.c', 'metrics/http.c', 'metrics/page.c', 'metrics/routes.c'),
  dependencies: [server_dep, cold_store_dep, libevent_dep, jemalloc_dep],
  install: true,
)

psctl_needs = [net_dep, checkpoint_dep, jansson_dep]
psctl_lib = static_library(
  'commands',
  files('psctl/commands.c', 'psctl/console.c', 'psctl/resting.c', 'psctl/status.c'),
  files('psctl/drain.c', 'psctl/members.c', 'psctl/roll.c'),
  files('psctl/jobs.c', 'psctl/listing.c', 'psctl/trend.c', 'psctl/view.c', 'psctl/watch.c'),
  dependencies: psctl_needs,
)
psctl_dep = declare_dependency(link_with: psctl_lib, dependencies: psctl_needs)
programs += executable('psctl', files('psctl/main.c'), dependencies: psctl_dep, install: true)

# It loads libpmix only under mpirun.
programs += executable(
  'psrun',
  files(
    'psrun/agent.c',
    'psrun/awake.c',
    'psrun/census.c',
    'psrun/chief.c',
    'psrun/child.c',
    'psrun/course.c',
    'psrun/deal.c',
    'psrun/handover.c',
    'psrun/main.c',
    'psrun/note.c',
    'psrun/outcome.c',
    'psrun/output.c',
    'psrun/place.c',
    'psrun/pmix.c',
    'psrun/probe.c',
    'psrun/roll.c',
    'psrun/seat.c',
    'psrun/shards.c',
    'psrun/slurm.c',
    'psrun/trust.c',
    'psrun/uplink.c',
    'psrun/will.c',
  ),
  dependencies: [net_dep, jansson_dep, cc.find_library('dl', required: false)],
  install: true,
)
