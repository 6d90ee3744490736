executable('threads', 'threads.c', link_with: workload_lib, dependencies: [base_dep, libworker_dep])
