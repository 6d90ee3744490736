subdir('base')

schema = custom_target(
  'schema',
  input: 'psd.proto',
  output: ['psd.pb-c.c', 'psd.pb-c.h'],
  command: [
    protoc,
    '--proto_path=@CURRENT_SOURCE_DIR@',
    '--c_out=@OUTDIR@',
    '@INPUT@',
  ],
)

proto_lib = static_library(
  'proto',
  schema,
  files(
    'address.c',
    'buffers.c',
    'call.c',
    'channel.c',
    'charter.c',
    'crypto.c',
    'handshake.c',
    'int8.c',
    'job_name.c',
    'layout.c',
    'message.c',
    'pages.c',
    'piece.c',
    'records.c',
    'scratch.c',
    'secret.c',
    'shard_set.c',
    'spec.c',
    'table.c',
    'tensors.c',
    'tls.c',
    'tuning.c',
    'wire.c',
  ),
  c_args: '-ffp-contract=off',
  dependencies: [base_dep, protobuf_dep, openssl_dep],
)
proto_dep = declare_dependency(
  link_with: proto_lib,
  sources: schema[1],
  dependencies: [base_dep, protobuf_dep, openssl_dep],
)

net_lib = static_library(
  'net',
  files(
    'net/convoy.c',
    'net/local.c',
    'net/lookup.c',
    'net/net.c',
    'net/path.c',
    'net/process.c',
    'net/queue_pair.c',
    'net/rdma.c',
    'net/socket.c',
    'net/tcp_state.c',
    'net/verbs.c',
  ),
  dependencies: [proto_dep, uv_dep, verbs_dep],
)
net_dep = declare_dependency(link_with: net_lib, dependencies: [proto_dep, uv_dep, dl_dep])
