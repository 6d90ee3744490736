# The Python package as a wheel holds it: every file under libworker/, and the library among them.
package_dir = import('python').find_installation(pure: false).get_install_dir() / 'libworker'
install_subdir(
  'libworker',
  install_dir: package_dir,
  strip_directory: true,
  exclude_directories: ['__pycache__', 'sweep/__pycache__', 'torch/__pycache__'],
)
shared_library('worker', libworker_object, kwargs: libworker_linking, install_dir: package_dir)
