#!/bin/sh
# overlay.sh VERSION FOLDER: installs CuPy in FOLDER, so that it runs on the stand-in libraries.
#
# CuPy's wheel links the CUDA runtime statically, and that runtime needs NVIDIA's own driver.
# So the one module that calls it is compiled again, unchanged, against a shared libcudart.
set -eu
[ $# = 2 ] || { echo "usage: [PYTHON=...] $0 VERSION FOLDER" >&2; exit 2; }
version=$1 folder=$(realpath -m "$2") python=${PYTHON:-python3}
module=cupy_backends/cuda/api/runtime
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

pip() { "$python" -m pip --quiet "$@"; }
ask() { "$python" -c "import sysconfig, nvidia; print($1)"; }

case $version in
    13.*) cython='Cython>=3,<3.2' companion=fastrlock ;;
    *) cython='Cython>=3.2,<3.3' companion=cuda-pathfinder ;;
esac
pip install --no-deps --upgrade --target "$folder" "cupy-cuda12x==$version" "$companion"
pip install --no-deps --target "$work/tools" "$cython" 'setuptools>=77'
export PYTHONPATH="$work/tools:$folder"
# pip runs setup.py even to download, which without the stub looks for a CUDA toolkit.
CUPY_INSTALL_USE_STUB=1 pip download --no-deps --no-binary cupy --no-build-isolation \
    --dest "$work" "cupy==$version"
tar -xzf "$work/cupy-$version.tar.gz" -C "$work" "cupy-$version/cupy_backends"
cd "$work/cupy-$version"

wheels=$(ask 'nvidia.__path__[0]')
cuda=$(sed -n 's/^#define CUDA_VERSION //p' "$wheels/cuda_runtime/include/cuda.h")
"$python" -m cython -3 --cplus -I . -o runtime.cpp "$module.pyx" \
    -E "CUPY_USE_CUDA_PYTHON=False,CUPY_CUDA_VERSION=$cuda,CUPY_HIP_VERSION=0" 2>log || { cat log; exit 1; }
# The runtime's wheel lacks this header, and there is no profiler to start.
printf 'static cudaError_t cudaProfiler%s() { return cudaSuccess; }\n' Start Stop >cuda_profiler_api.h
${CXX:-c++} -O0 -w -shared -fPIC -o runtime.so runtime.cpp -I . -I "$(dirname $module)" \
    -I "$(ask 'sysconfig.get_path("include")')" \
    -I "$wheels/cuda_runtime/include" -I "$wheels/cuda_nvcc/include" -I "$wheels/cuda_cccl/include" \
    "$wheels/cuda_runtime/lib/libcudart.so.12" -Wl,-rpath,"$wheels/cuda_runtime/lib"
mv runtime.so "$folder/$module$(ask 'sysconfig.get_config_var("EXT_SUFFIX")')"
touch "$folder/ready"
