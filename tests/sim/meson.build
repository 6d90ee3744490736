# The real cores in a simulated world. Its layout has a finer grain than the product's, so that a
# model of a hundred numbers has full chunks, remainders and shared frames.
sim_lib = static_library(
  'sim',
  files('clock.c', 'consoles.c', 'disk.c', 'faults.c', 'holders.c', 'inventories.c', 'lookups.c', 'model.c', 'operator.c', 'ranks.c', 'roundings.c', 'row_files.c', 'row_loop.c', 'scenario.c', 'servers.c', 'sheets.c', 'spills.c', 'states.c', 'strangers.c', 'tables.c', 'tracer.c', 'trainers.c', 'transfers.c', 'updates.c', 'wire.c'),
  files('sets/charters.c', 'sets/folders.c', 'sets/guesses.c', 'sets/lineages.c', 'sets/members.c', 'sets/mishaps.c', 'sets/admin.c', 'sets/tree.c'),
  files('../../libworker/arena.c', '../../proto/layout.c'),
  # A fuzzer is to be guided by the cores alone.
  c_args: (fuzzing ? ['-fno-sanitize=fuzzer-no-link'] : []) + ['-DMIN_CHUNK_BYTES=128', '-DMIN_FRAME_BYTES=128', '-DLARGEST_PAGE_BYTES=sysconf(_SC_PAGESIZE)', '-include', 'unistd.h'],
  dependencies: [core_dep, client_dep],
)
sim_dep = declare_dependency(
  link_whole: sim_lib,
  link_args: '-Wl,--wrap=kernels_best,--wrap=row_step_close,--wrap=shelf_set,--wrap=balance_make_room,--wrap=council_begin_epoch',
  dependencies: [core_dep, client_dep, math_dep],
)
sim = executable('sim', 'main.c', dependencies: sim_dep)
families = {
  'sim': [1, 1500],
  'sim_calls': [1000001, 1000],
  'sim_tables': [2000001, 500],
  'sim_sets': [3000001, 1000],
}
share = get_option('b_sanitize') == 'none' ? 1 : 4 # a seed takes four times as long
foreach name, seeds : families
  test(name, sim, args: [seeds[0].to_string(), (seeds[1] / share).to_string()], suite: 'core', timeout: 300)
endforeach
