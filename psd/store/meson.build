checkpoint_lib = static_library(
  'checkpoint',
  files('export.c', 'folder.c', 'format.c', 'state_folder.c'),
  dependencies: [proto_dep, xxhash_dep],
)
checkpoint_dep = declare_dependency(link_with: checkpoint_lib, dependencies: proto_dep)
