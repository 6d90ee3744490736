model_sources = files(
  'alexnet.c',
  'cnn.c',
  'googlenet.c',
  'inception3.c',
  'inception_resnet.c',
  'lenet.c',
  'model.c',
  'resnet.c',
  'resnet_cifar.c',
  'vgg.c',
  'vgg_cifar.c',
)
