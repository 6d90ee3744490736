# run.sh links these with libFuzzer. Other builds only compile them, so that they cannot rot.
forgery_dep = declare_dependency(
  sources: files('forgery.c', 'row_forgery.c', 'set_forgery.c'),
  dependencies: sim_dep,
)
fuzz_targets = {
  'client': [forgery_dep],
  'frames': [proto_dep],
  'rows': [checkpoint_dep, xxhash_dep],
  'safetensors': [base_dep],
  'shard': [forgery_dep],
}
foreach name, dependencies : fuzz_targets
  source = 'fuzz_@0@.c'.format(name)
  if fuzzing
    executable('fuzz_' + name, source, dependencies: dependencies, link_args: '-fsanitize=fuzzer')
  else
    static_library('fuzz_' + name, source, dependencies: dependencies)
  endif
endforeach
