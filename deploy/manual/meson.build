# Man pages and shell completion, generated from each program's --help and from libworker.h.
if get_option('wheel') or get_option('b_sanitize') != 'none' or not meson.can_run_host_binaries()
  subdir_done()
endif

manual_pages = ['libworker.3']
foreach program : programs
  manual_pages += program.name() + '.1'
endforeach
manual_generator = {
  'command': [
    find_program('python3'), '-B', files('generate.py'),
    '@INPUT@', '@OUTDIR@', meson.project_version(), manual_pages,
  ],
  'depend_files': files('completion.py', 'help_page.py', 'roff.py'),
  'install': true,
}

foreach program : programs
  name = program.name()
  custom_target(
    name + '-manual',
    input: program,
    output: [name + '.1', name + '.bash', '_' + name, name + '.fish'],
    install_dir: [
      get_option('mandir') / 'man1',
      get_option('datadir') / 'bash-completion/completions',
      get_option('datadir') / 'zsh/site-functions',
      get_option('datadir') / 'fish/vendor_completions.d',
    ],
    kwargs: manual_generator,
  )
endforeach
custom_target(
  input: meson.project_source_root() / 'libworker/libworker.h',
  output: 'libworker.3',
  install_dir: get_option('mandir') / 'man3',
  kwargs: manual_generator,
)
