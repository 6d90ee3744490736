subdir('base')

protobuf_dep = dependency('libprotobuf-c')
schema = custom_target(
  'schema',
  input: 'psd.proto',
  output: ['psd.pb-c.c', 'psd.pb-c.h'],
  command: [
    find_program('protoc-c'),
    '--proto_path=@CURRENT_SOURCE_DIR@',
    '--c_out=@OUTDIR@',
    '@INPUT@',
  ],
)

proto_lib = static_library(
  'proto',
  schema,
  files('image.c', 'job.c', 'layout.c', 'pages.c', 'scratch.c'),
  dependencies: [base_dep, protobuf_dep],
)
proto_dep = declare_dependency(
  link_with: proto_lib,
  sources: schema[1],
  dependencies: [base_dep, protobuf_dep],
)
