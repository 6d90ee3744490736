executable('threads', 'threads.c', link_with: workload_lib, dependencies: [base_dep, libworker_dep])
executable('delay_line', 'delay_line.c', link_with: workload_lib, dependencies: base_dep)

# These are preloaded, also into programs that have no sanitizer.
foreach name : ['faulty_disk', 'slow_lanes']
  shared_module(name, name + '.c', c_args: '-U_FORTIFY_SOURCE', override_options: 'b_sanitize=none')
endforeach
