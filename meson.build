project(
  'psd',
  version: '0.1.0',
  meson_version: '>= 1.0.0',
  default_options: ['c_std=gnu11', 'buildtype=release', 'warning_level=2', 'libdir=lib'],
)

subdir('deploy/libraries')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DPSD_VERSION="@0@"'.format(meson.project_version()),
  '-fvisibility=hidden',
  '-Wshadow',
  '-Wstrict-prototypes',
  '-Wmissing-prototypes',
  '-Wvla',
  language: 'c',
)
if get_option('wheel')
  add_project_link_arguments('-static-libgcc', language: 'c')
endif

root_include = include_directories('.')
programs = [] # all that are installed

subdir('proto')
subdir('psd')
subdir('libworker')
subdir('trainer')
subdir('deploy/manual')
if get_option('tests')
  subdir('tests')
endif
