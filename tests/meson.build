cmocka_dep = dependency('cmocka')

fuzzing = '-fsanitize=fuzzer-no-link' in get_option('c_args')

subdir('bench')
subdir('chaos')
subdir('sim')
subdir('fuzz')
subdir('unit')
if is_variable('engine_dep')
  subdir('trainer/engine')
  subdir('trainer/cuda')
endif
if is_variable('data_dep')
  subdir('trainer/data')
  # Only compiled here, so that it cannot rot; tests/fuzz/data.sh links and runs it.
  static_library('fuzz_data', 'fuzz/fuzz_data.c', dependencies: data_dep)
endif
if is_variable('worker_dep')
  subdir('trainer/worker')
endif
