# Unit tests of the base, the protocol and the cores.
counted_allocations_dep = declare_dependency(
  link_args: '-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=pages_alloc',
)
unit_tests = {
  'address': [proto_dep],
  'bf16': [base_dep],
  'channel': [proto_dep],
  'checkpoint': [checkpoint_dep],
  'clock': [declare_dependency(sources: '../../libworker/trace/clock.c'), base_dep],
  'combine': [core_dep, math_dep],
  'cores': [sim_dep, counted_allocations_dep],
  'deposit': [server_dep],
  'flags': [base_dep],
  'fork': [libworker_dep, base_dep],
  'half': [base_dep, math_dep],
  'int8': [proto_dep],
  'layout': [proto_dep],
  'libworker': [libworker_dep, base_dep],
  'net': [net_dep],
  'optimizer': [optimizer_dep],
  'queue': [core_dep],
  'row_files': [checkpoint_dep],
  'row_arithmetic': [table_dep, math_dep],
  'row_index': [table_dep],
  'safetensors': [base_dep],
  'shelf': [table_dep, cold_store_dep],
  'shelf_model': [table_dep, cold_store_dep],
  'spec': [proto_dep],
  'tables': [libworker_dep, base_dep, proto_dep],
  'text': [base_dep],
  'trend': [psctl_dep],
  'transfers': [sim_dep],
}
foreach name, dependencies : unit_tests
  program = executable('test_' + name, 'test_@0@.c'.format(name), dependencies: dependencies + cmocka_dep)
  test(name, program, suite: 'core', timeout: 300, env: {'VGG16_SHAPES': meson.project_source_root() / 'tests/shapes/vgg16.txt'})
endforeach
