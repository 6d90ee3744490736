#!/usr/bin/env bash
# Installs what is missing for one purpose, and says so first.
set -euo pipefail

usage() {
    cat <<'END'
Usage: deploy/setup.sh [build|deb|demo|gpu|test|lint|bench|packages|rdma]

  build     a compiler and the libraries, from Debian's packages (the default)
  deb       build, and what deploy/debian/build.sh packages it with
  demo      build, and Fashion-MNIST
  gpu       demo, and what deploy/gpu-check builds its tests with
  test      demo, a Python environment with pytest and PyTorch, and two models (about 7 GB)
  lint      test, and the linters
  bench     test, and Python environments with TensorFlow and with FBGEMM (about 8 GB)
  packages  test, and what tests/packages/run.sh makes and checks chroots with
  rdma      test, and QEMU and Soft-RoCE for tests/rdma/run.sh

Python environments and models go under ${XDG_CACHE_HOME:-~/.cache}/psd.
The CUDA toolkit is never installed.
END
}

root=$(cd "$(dirname "$0")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/psd

build=(
    build-essential meson ninja-build pkg-config
    libuv1-dev libprotobuf-c-dev protobuf-c-compiler libjemalloc-dev libjansson-dev
    libssl-dev libxxhash-dev libevent-dev liblmdb-dev libibverbs-dev
    libdnnl-dev zlib1g-dev libjpeg-dev libpng-dev libwebp-dev libtiff-dev libgif-dev
    libsnappy-dev libzip-dev libzstd-dev
)
demo=("${build[@]}" dataset-fashion-mnist)
gpu=("${demo[@]}" libcmocka-dev)
test=("${gpu[@]}" jq strace systemd iproute2 iperf3 prometheus python3-venv abigail-tools mandoc zsh fish)
test+=(docker-compose wordnet-base redis-server)
test+=(openmpi-bin slurmctld slurmd slurm-client munge)
lint=("${test[@]}" clang-format clang-tidy libomp-dev shellcheck git)

say() {
    echo "setup: $*" >&2
}

install_packages() {
    if ! command -v apt-get >/dev/null; then
        say "there is no apt-get here, so see to it that you have the equivalents of: $*"
        return
    fi
    local package missing=() as_root=()
    for package; do
        if [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) != installed* ]]; then
            missing+=("$package")
        fi
    done
    ((${#missing[@]} > 0)) || return 0
    if ((EUID != 0)); then
        if ! command -v sudo >/dev/null; then
            say "there is no sudo here; as root, run: apt-get install ${missing[*]}"
            exit 1
        fi
        as_root=(sudo)
    fi
    say "installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}"
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    "${apt[@]}" update >&2 || say "some package lists are out of date; trying all the same"
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2

    # Debian starts these at once, on every interface. The tests start their own.
    for package in "${missing[@]}"; do
        if [[ -d /run/systemd/system && $package =~ ^(prometheus|redis-server|slurmctld|slurmd|munge)$ ]]; then
            say "disabling the service $package, which the tests do not use"
            "${as_root[@]}" systemctl --quiet disable --now "$package"
        fi
    done
}

# install_python ENVIRONMENT REQUIREMENTS, where each line of that file is NAME==VERSION,
# and may end with: ; platform_machine == "NAME"
install_python() {
    local python=$1/bin/python system=/usr/bin/python3 missing
    [[ -x $system ]] || system=python3
    if [[ ! -x $python || ! -x $1/bin/pip ]]; then
        say "making a Python environment in $1"
        "$system" -m venv --clear "$1"
    fi
    missing=$("$python" -I - "$2" <<'END'
import os, sys
from importlib.metadata import distributions

held = {f"{d.name}=={d.version}".lower().replace("_", "-") for d in distributions()}
for line in open(sys.argv[1]):
    pin, _, marker = (part.strip() for part in line.partition("#")[0].partition(";"))
    if pin and pin not in held and (not marker or f'"{os.uname().machine}"' in marker):
        print(pin, end=" ")
END
    )
    [[ -n $missing ]] || return 0
    say "installing with pip into $1: $missing"
    "$python" -m pip install --quiet --disable-pip-version-check --no-compile -r "$2" >&2
}

# The tests run where there is no network.
fetch_models() {
    local model
    for model; do
        [[ ! -e $cache/models/${model/\//--}.fetched ]] || continue
        say "fetching $model from Hugging Face into $cache/models"
        "$cache/venv/bin/hf" download --quiet --cache-dir "$cache/models" "$model" \
            --include model.safetensors --include 'config.json' --include 'tokenizer*' \
            --include generation_config.json >/dev/null
        touch "$cache/models/${model/\//--}.fetched"
    done
}

purpose=${1:-build}
(($# <= 1)) || purpose=wrong
case $purpose in
build) install_packages "${build[@]}" ;;
deb) install_packages "${build[@]}" debhelper ;;
demo) install_packages "${demo[@]}" ;;
gpu) install_packages "${gpu[@]}" ;;
test | bench) install_packages "${test[@]}" ;;
packages) install_packages "${test[@]}" debootstrap git lintian ;;
rdma) install_packages "${test[@]}" qemu-system-x86 busybox-static cpio kmod ibverbs-providers ;;
lint) install_packages "${lint[@]}" ;;
-h | --help)
    usage
    exit
    ;;
*)
    usage >&2
    exit 2
    ;;
esac

if [[ $purpose == @(test|lint|bench|packages|rdma) ]]; then
    install_python "$cache/venv" "$root/tests/requirements.txt"
    fetch_models timm/resnet18.a1_in1k distilbert/distilgpt2
fi
if [[ $purpose == bench ]]; then
    install_python "$cache/venv-tensorflow" "$root/tests/bench/requirements.txt"
    install_python "$cache/venv-fbgemm" "$root/tests/bench/requirements-fbgemm.txt"
fi
