libworker_include = include_directories('.')
