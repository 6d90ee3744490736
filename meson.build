project(
  'psd',
  'c',
  version: '0.1.0',
  meson_version: '>= 1.0.0',
  default_options: ['c_std=gnu11', 'buildtype=release', 'warning_level=2', 'libdir=lib'],
)

cc = meson.get_compiler('c')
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

root_include = include_directories('.')
math_dep = cc.find_library('m')
threads_dep = dependency('threads')

subdir('proto')
subdir('psd')
subdir('libworker')
subdir('trainer')
if get_option('tests')
  subdir('tests')
endif
