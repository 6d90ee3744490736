# The base knows nothing of the protocol, so every program may use it.
base_lib = static_library(
  'base',
  files('atomic_file.c', 'bf16.c', 'cgroup.c', 'cores.c', 'descriptors.c', 'error.c', 'flags.c', 'forks.c', 'home.c', 'log.c', 'safetensors.c', 'text.c'),
  dependencies: [jansson_dep, math_dep],
  include_directories: root_include,
)
base_dep = declare_dependency(
  link_with: base_lib,
  include_directories: root_include,
  dependencies: [math_dep, threads_dep],
)
