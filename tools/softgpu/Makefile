# `setup` runs this. After a change: make BUILD=ENVIRONMENT/softgpu
PYTHON ?= python3
BUILD ?= $(error name the folder that setup made, as in BUILD=.venv/softgpu)
WHEELS := $(abspath $(BUILD))/wheels/nvidia
WARNINGS := -Wall -Wextra -Werror
INCLUDES := $(foreach wheel,cuda_runtime cuda_nvcc cuda_cccl cublas cudnn nccl,-isystem $(WHEELS)/$(wheel)/include)
# The stand-ins define functions that NVIDIA has deprecated, too.
CXXFLAGS := -std=c++20 -O0 -g1 -fPIC $(WARNINGS) -Wno-deprecated-declarations -MMD $(INCLUDES)
LIB := $(BUILD)/lib
VERSIONS_ONLY := libcudnn.so.9 libcufft.so.11 libcupti.so.12 libcusparse.so.12 libcusolver.so.11
LIBRARIES := libcuda.so.1 libcudart.so.12 libnvJitLink.so.12 $(VERSIONS_ONLY) \
  libcublas.so.12 libcublasLt.so.12 libnccl.so.2 libnvidia-ml.so.1

objects = $(patsubst %.cc,$(BUILD)/%.o,$(wildcard $(1)))
# A library is replaced by renaming, so that running processes keep the old one.
link = @mkdir -p $(@D); echo link $@; $(CXX) -shared -o $@.new $^ -Wl,-soname,$(@F),-rpath,'$$ORIGIN',-Bsymbolic-functions,-z,defs && mv $@.new $@

all: $(BUILD)/redirect.so $(BUILD)/device_node.so $(BUILD)/bin/ptxas $(BUILD)/bin/nvidia-smi $(addprefix $(LIB)/,$(LIBRARIES))

$(LIB)/libsoftgpu.so: $(call objects,core/*.cc); $(link)
$(LIB)/libcuda.so.1: $(call objects,driver/*.cc) $(BUILD)/stubs/cuda.o $(LIB)/libsoftgpu.so $(LIB)/libptx.so; $(link)
$(LIB)/libcudart.so.12: $(call objects,runtime/*.cc) $(BUILD)/stubs/cuda_runtime_api.o $(LIB)/libcuda.so.1 $(LIB)/libsoftgpu.so; $(link)
$(LIB)/libcublas.so.12: $(call objects,blas/legacy.cc blas/gemm.cc) $(BUILD)/stubs/cublas_v2.o $(LIB)/libsoftgpu.so; $(link)
$(LIB)/libcublasLt.so.12: $(call objects,blas/lt.cc blas/gemm.cc) $(BUILD)/stubs/cublasLt.o $(LIB)/libsoftgpu.so; $(link)
$(LIB)/libnccl.so.2: $(call objects,nccl/*.cc) $(BUILD)/stubs/nccl.o $(LIB)/libcudart.so.12 $(LIB)/libcuda.so.1 $(LIB)/libsoftgpu.so; $(link)
$(LIB)/libnvidia-ml.so.1: $(call objects,nvml/*.cc) $(LIB)/libsoftgpu.so; $(link)
$(LIB)/libnvJitLink.so.12: $(BUILD)/loader/jitlink.o $(LIB)/libsoftgpu.so; $(link)
$(addprefix $(LIB)/,$(VERSIONS_ONLY)): $(BUILD)/loader/versions.o $(BUILD)/stubs/cudnn.o $(LIB)/libsoftgpu.so; $(link)

$(LIB)/libptx.so: $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard ptx/*.cpp)); $(link)

# -march=native is for speed alone. Contraction would fuse what PTX rounds twice.
$(BUILD)/ptx/%.o: ptx/%.cpp
	@mkdir -p $(@D); echo compile $<; $(CXX) -std=c++17 -O2 -march=native -fPIC -fvisibility=hidden \
	  -ffp-contract=off -fno-math-errno $(WARNINGS) -MMD -c -o $@ $<

# With these, the build folder serves as CUDA_ROOT.
$(BUILD)/bin/%: loader/%
	@mkdir -p $(@D); cp $< $@; ln -sfn $(WHEELS)/cuda_nvcc/nvvm $(BUILD)/nvvm

$(BUILD)/%.so: loader/%.c
	@mkdir -p $(@D); $(CC) -O1 $(WARNINGS) -shared -fPIC -o $@.new $< && mv $@.new $@

$(BUILD)/blas/gemm.o $(BUILD)/nccl/reduce.o: private CXXFLAGS += -O3 -march=native
$(BUILD)/%.o: %.cc $(BUILD)/std.h.gch
	@mkdir -p $(@D); echo compile $<; $(CXX) $(CXXFLAGS) -include $(BUILD)/std.h -c -o $@ $<

# Reading the standard library again for each file would take most of the time.
$(BUILD)/std.h.gch:
	@mkdir -p $(@D); printf '#include <%s>\n' algorithm atomic condition_variable deque functional map \
	  memory mutex optional set sstream string thread vector >$(@:.gch=); $(CXX) $(CXXFLAGS) -x c++-header -o $@ $(@:.gch=)

# For each header: the prefix of its functions, and its status for "not supported".
STUBS_cuda := cu 801
STUBS_cuda_runtime_api := cuda 801
STUBS_cublas_v2 := cublas 15
STUBS_cublasLt := cublasLt 15
STUBS_cudnn := cudnn 3000
STUBS_nccl := nccl 3
$(BUILD)/stubs/%.o: tools/stubs.py
	@mkdir -p $(@D); echo '#include <$*.h>' | $(CC) -E $(INCLUDES) - | $(PYTHON) $< $(STUBS_$*) | $(CC) $(WARNINGS) -fPIC -c -o $@ -xc -

.PHONY: all
-include $(wildcard $(BUILD)/*/*.d)
