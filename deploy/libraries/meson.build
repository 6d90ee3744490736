# The outside libraries and tools of everything but the trainer, and one error for all that are missing.
# Each row has a library's name for pkg-config, its Debian package, and the name of its archive.
outside_libraries = [
  ['jansson', 'libjansson-dev', 'jansson'],
  ['libcrypto', 'libssl-dev', 'crypto'],
  ['libevent_core', 'libevent-dev', 'event_core'],
  ['libevent_extra', 'libevent-dev', 'event_extra'],
  ['libibverbs', 'libibverbs-dev', 'ibverbs'],
  ['libprotobuf-c', 'libprotobuf-c-dev', 'protobuf-c'],
  ['libssl', 'libssl-dev', 'ssl'],
  ['libuv', 'libuv1-dev', 'uv_a'],
  ['libxxhash', 'libxxhash-dev', 'xxhash'],
  ['lmdb', 'liblmdb-dev', 'lmdb'],
]
oldest_versions = {'libcrypto': '>= 3.0', 'libevent_extra': '>= 2.1.12', 'libssl': '>= 3.0'}
# A sanitizer brings its own allocator.
use_jemalloc = get_option('b_sanitize') == 'none' and (
  get_option('jemalloc').enabled()
  or dependency('jemalloc', required: get_option('jemalloc')).found()
)
if use_jemalloc
  outside_libraries += [['jemalloc', 'libjemalloc-dev', 'jemalloc']]
endif

have_compiler = add_languages('c', native: false, required: false)
pkg_config = find_program('pkg-config', required: false)
protoc = find_program('protoc-c', required: false)
missing_packages = have_compiler ? [] : ['build-essential']
missing_packages += pkg_config.found() ? [] : 'pkg-config'
missing_packages += protoc.found() ? [] : 'protobuf-c-compiler'

shared_deps = {}
foreach row : outside_libraries
  found = dependency(row[0], method: 'pkg-config', version: oldest_versions.get(row[0], []), required: false)
  missing_packages += found.found() or row[1] in missing_packages ? [] : row[1]
  shared_deps += {row[0]: found}
endforeach
if missing_packages.length() > 0
  error(
    'the build lacks some packages. Install them, or their equivalents outside Debian and Ubuntu:',
    'sudo apt-get install', ' '.join(missing_packages),
  )
endif

cc = meson.get_compiler('c')
math_dep = cc.find_library('m')
dl_dep = dependency('dl')
threads_dep = dependency('threads')

# The programs of a wheel hold their libraries, wherever there is an archive to take them from.
linked_deps = shared_deps
if get_option('wheel')
  foreach row : outside_libraries
    shared = shared_deps[row[0]]
    folders = shared.type_name() == 'pkgconfig' ? [shared.get_variable('libdir')] : []
    archive = cc.find_library(row[2], dirs: folders, static: true, required: false)
    if archive.found()
      headers = shared.partial_dependency(compile_args: true, includes: true)
      linked_deps += {row[0]: declare_dependency(dependencies: [headers, archive, math_dep])}
    endif
  endforeach
endif

jansson_dep = linked_deps['jansson']
jemalloc_dep = linked_deps.get('jemalloc', declare_dependency())
libevent_dep = [linked_deps['libevent_extra'], linked_deps['libevent_core']]
lmdb_dep = linked_deps['lmdb']
openssl_dep = declare_dependency(dependencies: [linked_deps['libssl'], linked_deps['libcrypto']])
protobuf_dep = linked_deps['libprotobuf-c']
uv_dep = linked_deps['libuv']
verbs_dep = shared_deps['libibverbs'].partial_dependency(compile_args: true) # loaded when asked for
xxhash_dep = linked_deps['libxxhash']
