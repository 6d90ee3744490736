# TFRecord's framing, which TensorBoard's event files share.
record_lib = static_library('record', files('record.c'), dependencies: base_dep)
record_dep = declare_dependency(link_with: record_lib, dependencies: base_dep)

data_sources = files(
  'augment.c',
  'cifar.c',
  'dataset.c',
  'example.c',
  'files.c',
  'folder.c',
  'format.c',
  'idx.c',
  'image.c',
  'jpeg.c',
  'labels.c',
  'layout.c',
  'loader.c',
  'names.c',
  'png.c',
  'resize.c',
  'roles.c',
  'sample.c',
  'splits.c',
  'stalls.c',
  'stream.c',
  'survey.c',
  'synthetic.c',
  'tfrecord.c',
)
data_needs = [record_dep]
foreach name : ['libjpeg', 'libpng', 'libxxhash', 'zlib']
  data_needs += dependency(name)
endforeach
data_lib = static_library('data', data_sources, dependencies: data_needs)
data_dep = declare_dependency(link_with: data_lib, dependencies: data_needs)
