# run.sh links these with libFuzzer. Other builds only compile them, so that they cannot rot.
fuzz_targets = {
  'safetensors': [base_dep],
}
foreach name, dependencies : fuzz_targets
  source = 'fuzz_@0@.c'.format(name)
  if '-fsanitize=fuzzer-no-link' in get_option('c_args')
    executable('fuzz_' + name, source, dependencies: dependencies, link_args: '-fsanitize=fuzzer')
  else
    static_library('fuzz_' + name, source, dependencies: dependencies)
  endif
endforeach
