event_schema = custom_target(
  'event_schema',
  input: 'event.proto',
  output: ['event.pb-c.c', 'event.pb-c.h'],
  command: [
    find_program('protoc-c'),
    '--proto_path=@CURRENT_SOURCE_DIR@',
    '--c_out=@OUTDIR@',
    '@INPUT@',
  ],
)
report_needs = [base_dep, record_dep, dependency('jansson'), dependency('libprotobuf-c')]
report_lib = static_library(
  'report',
  event_schema,
  files('bound.c', 'console.c', 'events.c', 'report.c', 'speed.c'),
  dependencies: report_needs,
)
report_dep = declare_dependency(link_with: report_lib, dependencies: report_needs)
