libworker_include = include_directories('.')

client_lib = static_library(
  'client',
  files(
    'core/calls.c',
    'core/causes.c',
    'core/chunks.c',
    'core/client.c',
    'core/comms.c',
    'core/controls.c',
    'core/errands.c',
    'core/events.c',
    'core/exchange.c',
    'core/holding.c',
    'core/joining.c',
    'core/leaving.c',
    'core/links.c',
    'core/membership.c',
    'core/mending.c',
    'core/pieces.c',
    'core/plan.c',
    'core/requests.c',
    'core/results.c',
    'core/routing.c',
    'core/row_calls.c',
    'core/row_frames.c',
    'core/row_relay.c',
    'core/row_set.c',
    'core/seeds.c',
    'core/sites.c',
    'core/spares.c',
    'core/steps.c',
    'core/transfers.c',
    'core/transports.c',
    'core/uploader.c',
    'core/waits.c',
  ),
  dependencies: proto_dep,
)
client_dep = declare_dependency(link_with: client_lib, dependencies: proto_dep)

api_lib = static_library(
  'api',
  files('api.c', 'arena.c', 'collectives.c', 'declaration.c', 'driver.c', 'embedded.c'),
  files('groups.c', 'held.c', 'state.c', 'tables.c'),
  files('trace/clock.c', 'trace/exchange.c', 'trace/file.c', 'trace/trace.c'),
  dependencies: [client_dep, server_dep],
)

# Both libraries are made of one object: all of our code that the API needs, with only lw_* global.
api_uses = [client_lib, server_lib, core_lib, checkpoint_lib, rows_lib, table_lib, optimizer_lib, net_lib, proto_lib, base_lib]
joined_object = custom_target(
  output: 'joined.o',
  command: [
    cc.cmd_array(), '-r', '-nostdlib', cc.get_id() == 'gcc' ? '-flinker-output=nolto-rel' : [],
    '-Wl,--whole-archive', api_lib, '-Wl,--no-whole-archive',
    '-Wl,--start-group', api_uses, '-Wl,--end-group', '-o', '@OUTPUT@',
  ],
)
libworker_object = custom_target(
  input: joined_object,
  output: 'libworker.o',
  command: [find_program('objcopy'), '--wildcard', '--keep-global-symbol=lw_*', '@INPUT@', '@OUTPUT@'],
)

# Never archives, since Debian's cannot go into a shared library.
libworker_needs = ['jansson', 'libprotobuf-c', 'libssl', 'libcrypto', 'libuv', 'libxxhash']
libworker_deps = [dl_dep, math_dep, threads_dep]
foreach name : libworker_needs
  libworker_deps += shared_deps[name]
endforeach
libworker_linking = {
  'dependencies': libworker_deps,
  # The lookup of a name may outlive its worker, so dlclose() must leave the code in place.
  'link_args': ['-Wl,--version-script=' + meson.current_source_dir() / 'libworker.map', '-Wl,-z,nodelete'],
  'link_depends': files('libworker.map'),
  'install': true,
}

if get_option('wheel')
  subdir('python')
  subdir_done()
endif

libworker = shared_library(
  'worker',
  libworker_object,
  kwargs: libworker_linking,
  version: meson.project_version(),
  soversion: '0',
)
libworker_dep = declare_dependency(link_with: libworker, include_directories: libworker_include)
static_library('worker', libworker_object, install: true)

# Flags, not Requires.private, so that users of the shared library need no other headers.
# Debian names the archive of libuv apart, and gives it a pkg-config file of its own.
libworker_static_needs = []
foreach name : libworker_needs
  apart = run_command(pkg_config, '--exists', name + '-static', check: false).returncode() == 0
  libworker_static_needs += apart ? name + '-static' : name
endforeach
libworker_static_flags = run_command(
  pkg_config, '--static', '--libs', libworker_static_needs,
  check: true,
).stdout().split()

install_headers('libworker.h')
import('pkgconfig').generate(
  name: 'libworker',
  filebase: 'libworker',
  description: 'The client library of the psd parameter server',
  libraries: ['-L${libdir}', get_option('prefix') == '/usr' ? [] : '-Wl,-rpath,${libdir}', '-lworker'],
  libraries_private: libworker_static_flags + ['-ldl', '-lm', '-pthread'],
)

if get_option('tests')
  executable('fit', 'examples/fit.c', dependencies: libworker_dep)
endif
