graph_sources = files(
  'blocks.c',
  'fit.c',
  'graph.c',
  'instance.c',
  'layers.c',
  'plan.c',
  'program.c',
)
