libworker_include = include_directories('.')

client_lib = static_library(
  'client',
  files(
    'core/client.c',
    'core/joining.c',
    'core/links.c',
    'core/plan.c',
    'core/steps.c',
    'core/waits.c',
  ),
  dependencies: proto_dep,
)
client_dep = declare_dependency(link_with: client_lib, dependencies: proto_dep)

libworker = shared_library(
  'worker',
  files('api.c', 'arena.c', 'declaration.c', 'driver.c', 'embedded.c'),
  dependencies: [client_dep, server_dep],
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'libworker.map',
  link_depends: 'libworker.map',
  version: meson.project_version(),
  soversion: '0',
  install: true,
)
libworker_dep = declare_dependency(link_with: libworker, include_directories: libworker_include)

install_headers('libworker.h')
import('pkgconfig').generate(
  name: 'libworker',
  filebase: 'libworker',
  description: 'The client library of the psd parameter server',
  libraries: ['-L${libdir}', '-Wl,-rpath,${libdir}', '-lworker'],
)

if get_option('tests')
  executable('fit', 'examples/fit.c', dependencies: libworker_dep)
endif
