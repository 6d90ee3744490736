# The cores use this too.
rows_lib = static_library('rows', files('rows.c'), dependencies: table_dep)
rows_dep = declare_dependency(link_with: rows_lib, dependencies: table_dep)

checkpoint_lib = static_library(
  'checkpoint',
  files('bundle.c', 'export.c', 'folder.c', 'format.c', 'place.c', 'row_file.c', 'sorter.c', 'state_folder.c'),
  dependencies: [rows_dep, xxhash_dep],
)
checkpoint_dep = declare_dependency(link_with: checkpoint_lib, dependencies: rows_dep)
