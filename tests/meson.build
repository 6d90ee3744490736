cmocka_dep = dependency('cmocka')

subdir('bench')
subdir('unit')
if is_variable('engine_dep')
  subdir('trainer/engine')
endif
if is_variable('data_dep')
  subdir('trainer/data')
endif
