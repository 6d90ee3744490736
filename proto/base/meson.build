# The base knows nothing of the protocol, so every program may use it.
base_lib = static_library(
  'base',
  files('error.c', 'log.c'),
  include_directories: root_include,
)
base_dep = declare_dependency(
  link_with: base_lib,
  include_directories: root_include,
  dependencies: [math_dep, threads_dep],
)
