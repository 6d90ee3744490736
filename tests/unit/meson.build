# Unit tests of the base, the protocol and the cores.
unit_tests = {
  'bf16': [base_dep],
  'checkpoint': [checkpoint_dep],
  'flags': [base_dep],
  'optimizer': [optimizer_dep],
  'safetensors': [base_dep],
}
foreach name, dependencies : unit_tests
  program = executable('test_' + name, 'test_@0@.c'.format(name), dependencies: dependencies + cmocka_dep)
  test(name, program, suite: 'core', timeout: 300)
endforeach
