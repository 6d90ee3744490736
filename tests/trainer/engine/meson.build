# The graph, the models and the CPU back end.
op_cases_lib = static_library(
  'op_cases',
  files('op_cases.c', 'op_list.c', 'op_trial.c', 'rig.c', 'stream_cases.c'),
  dependencies: base_dep,
)
op_cases_dep = declare_dependency(link_with: op_cases_lib, dependencies: engine_dep)

foreach name : ['cpu', 'graph', 'models']
  program = executable('test_' + name, 'test_@0@.c'.format(name), dependencies: [op_cases_dep, cmocka_dep])
  test(name, program, suite: 'trainer', timeout: 300)
  if name == 'cpu' and host_machine.cpu_family() == 'x86_64'
    # On a newer processor, this reaches the AVX2 kernels and the widening of bf16.
    test('cpu_avx2', program, env: ['ONEDNN_MAX_CPU_ISA=AVX2'], suite: 'trainer', timeout: 300)
  endif
endforeach

# One step of a model from a file to a file, for tests/parity.
executable('model_step', 'model_step.c', dependencies: op_cases_dep)

# The time of each layer, for tuning.
executable('layer_times', 'layer_times.c', dependencies: op_cases_dep)
