"""One rule for each cause, the most specific first. phrases.py explains the notation."""

from typing import NamedTuple


class LogRule(NamedTuple):
    """The messages that show a cause, one phrase on each line."""

    cause: str
    proofs: str = ""
    # Healthy runs print these too. They count only beside a failure that nothing else explains.
    hints: str = ""
    explains: tuple[str, ...] = ()  # causes that follow from it; a hint of it outranks them
    notices: str = ""  # worth a warning, although the job goes on
    # For an error that nothing else explains: substrings of its last frame, and of its message.
    raised_in: tuple[str, ...] = ()
    mentions: tuple[str, ...] = ()
    confirm: str = "jaxcomm check"
    vague: bool = False  # it is usually the consequence of another cause
    follows_timeouts: bool = False  # tearing a job down produces it too
    follows_errors: bool = False  # any earlier error, known or not, produces it too


_GPUS = "jaxcomm check --platform gpu"
_HOST = "jaxcomm check --only 'host.*'"
_P2P = "jaxcomm check --level full --only 'p2p.*' --only 'copy.*'"
_PROCESSES = "jaxcomm check --level full --only '*.processes*'"
_SOAK = "jaxcomm check --level full --soak 10m"
_NODES = "jaxcomm check --launcher slurm"
_VERIFY = "jaxcomm verify -- python train.py"
_CUDA_LIBRARIES = "{libcudart|libcublas|libcudnn|libcusparse|libcusolver|libcufft|libcurand|libcupti|libnvrtc|libnvjitlink|libnvshmem}"

RULES = (
    LogRule(
        "gpu-lost",
        """
        fallen off the bus
        {GPU is lost|NVML_ERROR_GPU_IS_LOST|NVMLError_GpuIsLost}
        Unable to determine the device handle for GPU
        {nvmlDeviceGetHandleBy|nvmlDeviceGetP2PStatus} ... failed: Unknown Error
        NVRM ... {RmInitAdapter|rm_init_adapter} failed
        """,
        confirm=_HOST,
    ),
    LogRule(
        "ecc-error",
        """
        {uncorrectable|uncorrected|double bit} ECC error !! {errors : 0|error : 0|errors=0|count : 0}
        {CUDA_ERROR_ECC_UNCORRECTABLE|cudaErrorECCUncorrectable}
        uncorrectable double bit error
        Remapping Failure Occurred : Yes
        """,
        confirm=_HOST,
    ),
    LogRule(
        "nvlink-error",
        """
        uncorrectable NVLink error
        {CUDA_ERROR_NVLINK_UNCORRECTABLE|cudaErrorNvlinkUncorrectable}
        NVLink: fatal error
        SXid ... fatal !! non-fatal
        Invalid access of peer GPU memory over nvlink or a hardware error
        """,
        confirm=_P2P,
    ),
    LogRule(
        "pcie-error",
        """
        AER: ... {Uncorrected|Uncorrectable} (Fatal) error
        PCIe Bus Error: severity={Uncorrected|Uncorrectable} (Fatal)
        {AER: device recovery failed|DPC: containment event}
        """,
        confirm=_HOST,
    ),
    LogRule(
        "gpu-needs-reset",
        """
        {GPU requires reset|NVML_ERROR_RESET_REQUIRED}
        Timeout ... waiting for RPC ... GSP
        """,
        confirm=_HOST,
    ),
    LogRule(
        "mnnvl-unavailable",
        """
        MNNVL ... is available but not {working|supported} on this system
        """,
        confirm=_NODES,
    ),
    LogRule(
        "fabric-manager",
        """
        system not yet initialized
        {CUDA_ERROR_SYSTEM_NOT_READY|cudaErrorSystemNotReady|Cuda failure 802|cuInit ... error 802|cuInit ... error (802)}
        nvls.cc ... WARN Cuda failure !! out of memory
        Failed to bind NVLink SHARP !! out of memory
        fabric manager ... {don't match|does not match|doesn't match} with driver version
        Failed to start ... {fabric manager|fabricmanager}
        fabricmanager.service{: Failed| failed|: Control process exited}
        """,
        confirm=_HOST,
    ),
    LogRule(
        "driver-library-mismatch",
        """
        Driver/library version mismatch
        {NVML_ERROR_LIB_RM_VERSION_MISMATCH|NVMLError_LibRmVersionMismatch}
        NVRM: API mismatch
        {CUDA_ERROR_SYSTEM_DRIVER_MISMATCH|cudaErrorSystemDriverMismatch}
        system has unsupported display driver
        forward compatibility was attempted on non supported HW
        {CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE|cudaErrorCompatNotSupportedOnDevice}
        kernel version ... does not match DSO version
        """,
        confirm=_HOST,
    ),
    LogRule(
        "container-lost-gpus",
        """
        Failed to initialize NVML: {Unknown Error|GPU access blocked}
        nvmlInit ... failed: Unknown Error
        NVMLError_Unknown ... nvmlInit
        /dev/nvidia ... Operation not permitted
        """,
        confirm=_HOST,
    ),
    LogRule(
        "driver-too-old",
        """
        CUDA driver version is insufficient
        {CUDA_ERROR_INSUFFICIENT_DRIVER|cudaErrorInsufficientDriver}
        NVIDIA driver on your system is too old
        {CUDA_ERROR_UNSUPPORTED_PTX_VERSION|cudaErrorUnsupportedPtxVersion}
        PTX was compiled with an unsupported toolchain
        {CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER|cudaErrorCallRequiresNewerDriver}
        API call is not supported in the installed CUDA driver
        unsatisfied condition: cuda>=
        Unsupported .version ... current version is
        """,
        # XLA prints this guess for any driver. Only one from before CUDA 12 makes it likely.
        hints="Possibly insufficient driver version: {3|4|50|51}",
        explains=("cuda-library-error",),
        confirm=_HOST,
    ),
    LogRule(
        "driver-unavailable",
        """
        couldn't communicate with the NVIDIA driver
        Found no NVIDIA driver on your system
        {NVML_ERROR_DRIVER_NOT_LOADED|NVMLError_DriverNotLoaded|nvml error: driver not loaded}
        {CUDA_ERROR_STUB_LIBRARY|CUDA driver is a stub library}
        could not select device driver ... gpu
        {failed call to cuInit: UNKNOWN ERROR (34)|cuInit(0) failed: Unknown CUDA error 303}
        {ImportError:|OSError:|while loading shared libraries:} libcuda.so.1: cannot open
        cuInit(0) failed: CUDA_ERROR_UNKNOWN
        """,
        hints="failed call to {cuInit|cuDevicePrimaryCtxRetain}: ... CUDA_ERROR_UNKNOWN",
        explains=("missing-gpu", "cpu-fallback"),
        confirm=_HOST,
    ),
    LogRule(
        "bad-xla-flag",
        """
        Unknown {flag|flags} in {|TF_}XLA_FLAGS
        Couldn't interpret value ... for flag
        Could not open file ... to read flags for environment variable
        Check failed ... Flag parsing failed
        parse_flags_from_env.cc ... Check failed
        No such compile option: 'xla_
        """,
    ),
    LogRule(
        "mixed-gpu-models",
        """
        executable is built for device ... cannot run it on device
        Compute capability mismatch
        error: unsupported target: 'gfx
        """,
        confirm="jaxcomm check --only 'mixed.*'",
    ),
    LogRule(
        "jax-plugin-mismatch",
        """
        jaxlib version ... is newer than and incompatible
        jaxlib {is version|version} ... but this version of jax requires
        Mismatched PJRT plugin PJRT API version
        JAX plugin ... is not compatible
        Plugin PJRT API version ... older than the minimum supported
        Unexpected PJRT_ ... size: expected
        {Unexpected option name passed to PJRT_Client_Create|PJRT_Api already exists for device type}
        register_custom_{call_target|type_id|type}(): incompatible function arguments
        module 'jax_cuda ... has no attribute
        AttributeError: module 'jaxlib ... has no attribute !! Unable to initialize backend
        Error: {No module named 'jaxlib.|No module named 'jax_cuda} !! xla_extension
        ImportError: cannot import name ... from 'jaxlib
        """,
        raised_in=("/jax_plugins/", "/jax/_src/lib/"),
        confirm=_HOST,
    ),
    LogRule(
        "cudnn-mismatch",
        """
        Loaded runtime CuDNN library ... but source was compiled with
        cuDNN version {incompatibility|mismatch}
        CUDNN_STATUS_{|SUBLIBRARY_}VERSION_MISMATCH
        Found cuDNN version ... but JAX was built against
        Outdated cuDNN installation found
        libcudnn ... undefined symbol
        """,
        confirm=_GPUS,
    ),
    LogRule(
        "nccl-version-mismatch",
        """
        undefined symbol: {nccl|pnccl}
        Mismatched NCCL {|git} {version|versions} detected
        NCCL version mismatch
        {Incompatible NCCL versions|NCCL library is too old|NCCL library is not backwards compatible}
        application was compiled with too old version of NCCL
        undefined reference to `nccl
        WARN {Invalid config blocking attribute value|ncclConfig_t argument not initialized}
        """,
        # XLA's own calls are valid, so a NCCL that refuses one is likely older than its header.
        hints="{NCCL operation|stream))} ... failed: invalid argument",
        confirm=_PROCESSES,
    ),
    LogRule(
        "nccl-missing",
        """
        nccl library could not be loaded
        libnccl.so ... cannot open shared object file !! libnccl-net
        nccl.h{: No such file| file not found}
        cannot find -lnccl
        cupy.cuda.nccl' has no attribute
        {ImportError|ModuleNotFoundError}: No module named 'cupy
        cannot import name 'nccl' from 'cupy
        {doesn't have NCCL built in|NCCL is not installed|NCCL is not available}
        {Unable to load|Failed to find|Could not find|Could NOT find} NCCL !! {plugin|symbol}
        {NCCL support is not available|NCCL in Ray requires Cupy}
        """,
        confirm="jaxcomm check --only 'p2p.*'",
    ),
    LogRule(
        "unsupported-gpu-arch",
        """
        no kernel image is available
        {CUDA_ERROR_NO_BINARY_FOR_GPU|cudaErrorNoKernelImageForDevice}
        {Cuda failure|CUDA error} ... invalid device function
        Failed to load ... {CUDA_ERROR_INVALID_IMAGE|CUDA_ERROR_INVALID_PTX}
        ptxas fatal ... is not defined for option 'gpu-name'
        failed to get PTX kernel ... from module: CUDA_ERROR_NOT_FOUND
        PTX version ... does not support target
        {Unsupported gpu architecture|invalid value for --gpu-architecture}
        {RuntimeError:|UNIMPLEMENTED:} ... ptxas too old !! {.cc:|Warning}
        {CUBLAS_STATUS_ARCH_MISMATCH|does not support explicit gemm algorithms}
        Error: ... {requires compute capability|only supported on Ampere|is not supported by your GPU}
        """,
        hints="""
        {ptxas does not support CC|ptxas too old}
        is not compatible with the current PyTorch installation
        Unknown compute capability
        """,
        explains=("nccl-cuda-error", "cuda-library-error", "xla-internal-error", "cpu-fallback"),
        confirm=_GPUS,
    ),
    LogRule(
        "cuda-library-missing",
        f"""
        Unable to load {{CUDA|cuSPARSE|cuBLAS|cuSOLVER|cuFFT|cuDNN|cuPTI}}. Is it installed
        backend failed to initialize: Unable to load CUDA
        The {{cuSPARSE|cuBLAS|cuSOLVER|cuFFT|cuDNN|cuPTI}} library was not found
        {{Error:|error while loading shared libraries:|Could not load library}} {_CUDA_LIBRARIES} ... cannot open shared object !! dlerror
        {{libcublas|libcusparse|libcusolver|libnvjitlink|libcupti}} ... undefined symbol
        {{Couldn't find|Couldn't invoke|Couldn't get|Failed to launch|Couldn't find a suitable version of}} ptxas !! {{Relying on driver|Falling back|Warning}}
        {{nvlink|ptxas}} fatal ... {{newer than toolkit|ABI version}}
        {{libdevice not found|No PTX compilation provider is available}}
        Outdated {{CUDA|cuSPARSE|cuBLAS|cuSOLVER|cuFFT|cuPTI}} installation found
        Found {{CUDA|cuSPARSE|cuBLAS|cuSOLVER|cuFFT|cuPTI}} version ... but JAX was built against
        {{CuPy failed to load|Failure finding}} {_CUDA_LIBRARIES}
        """,
        hints=f"""
        Could not load dynamic library {_CUDA_LIBRARIES}
        Can't find libdevice directory
        """,
        explains=("cuda-library-error", "cpu-fallback"),
        confirm=_GPUS,
    ),
    LogRule(
        "duplicate-gpu",
        """
        Duplicate GPU detected
        Multiple Ranks {are using|detected using} the same GPU
        """,
        confirm="jaxcomm check --only 'p2p.*'",
    ),
    LogRule(
        "invalid-device-ordinal",
        """
        invalid device ordinal
        {CUDA_ERROR_INVALID_DEVICE:|cudaErrorInvalidDevice:|AssertionError: Invalid device id}
        {No matching device found for local_hardware_id|No matching device found for device_id}
        Invalid number of GPUs ... requested but only
        device >= 0 && device < num_gpus
        Attempting to deserialize object on CUDA device ... but torch.cuda.device_count() is
        """,
        confirm=_HOST,
    ),
    LogRule(
        "rank-not-in-group",
        """
        {global rank|rank} ... is not part of {the |}group
        invalid root ... root should be in the
        {invalid root rank|Invalid rank requested}
        """,
        confirm=_PROCESSES,
    ),
    LogRule(
        "collective-mismatch",
        """
        Detected mismatch between collectives
        collective mismatch error
        op.preamble.length <= op.nbytes
        Received data size doesn't match expected size
        sync_global_devices name mismatch
        passed to device_put is not the same on each process
        An unexpected peer shows up in the launch group
        Conflicting tasks specified ... for the same barrier
        message truncated : receiving ... bytes instead of
        {DDP expects same model across all ranks|appears not to match sizes of the same param}
        """,
        confirm=_PROCESSES,
        follows_timeouts=True,
    ),
    LogRule(
        "nccl-topology",
        """
        Attribute ... of node ... not found
        WARN ... {XML Parse error|XML Parse :|Could not find a path for pattern|No path found} !! falling back
        WARN ... {Could not find NET with id|Error : ring ... does not loop back|Too many XML nodes}
        """,
        confirm=_P2P,
    ),
    LogRule(
        "shm-too-small",
        """
        {Error while creating shared memory segment|failed to create shared memory file}
        failed to extend /dev/shm
        posix_fallocate failed ... No space left !! {/tmp|/home|/data}
        /dev/shm ... No space left on device !! object store is using
        No space left on device ... /dev/shm !! object store is using
        {insufficient shared memory|workers are out of shared memory}
        unable to {write to file|allocate shared memory|mmap} ... </torch_
        """,
        # A stack: the memory was granted, and there was none when NCCL touched it.
        hints="0x ... ncclShm{Open|Setup|Allocate}",
        explains=("disk-full", "crash"),
        confirm=_HOST,
    ),
    LogRule(
        "memlock-limit",
        """
        {ibv_reg_mr|ibv_reg_dmabuf_mr|ibv_create_cq|ibv_create_qp} ... Cannot allocate memory !! UCX
        Call to ibv_reg_mr failed !! {with error|failed :}
        UCX ERROR ... ibv_create_cq(cqe= ... Cannot allocate memory
        """,
        hints="{RLIMIT_MEMLOCK is|ERROR ... Please set max locked memory}",
        explains=("infiniband-error",),
        confirm=_HOST,
    ),
    LogRule(
        "disk-full",
        """
        {No space left on device|Disk quota exceeded} !! {shm|shared memory|inotify|NCCL WARN}
        {OutOfDiskError|Local disk is full}
        PytorchStreamWriter failed writing file
        enforce fail at inline_container ... unexpected pos
        """,
        confirm=_HOST,
    ),
    LogRule(
        "open-file-limit",
        """
        Too many open files !! {inotify|directory watch|fsnotify|ulimit}
        """,
        confirm=_HOST,
    ),
    LogRule(
        "process-limit",
        """
        RuntimeError: can't start new thread
        creation via pthread_create() failed
        pthread_create failed ... Resource temporarily unavailable
        LLVM ERROR: pthread_create failed
        """,
        confirm=_HOST,
    ),
    LogRule(
        "host-out-of-memory",
        """
        {Out of memory|Memory cgroup out of memory}: {Killed|Kill} process
        {invoked oom-killer|oom-kill:constraint|oom_kill event|oom-kill event}
        OOMKilled !! {OOMKilled: false|OOMKilled=false}
        {srun|slurmstepd}: error ... {Out Of Memory|exceeded memory limit}
        {TERM_MEMLIMIT|PBS: job killed: mem|PBS: job killed: vmem|node was low on resource: memory}
        {killed due to the node running low on memory|killed due to memory pressure}
        session crashed after using all available RAM
        {RayOutOfMemoryError|ray.exceptions.OutOfMemoryError|_ArrayMemoryError}
        DefaultCPUAllocator: {can't allocate|not enough} memory
        {what():|Error:|an instance of} std::bad_alloc !! {cuda|rmm}
        {LLVM ERROR: out of memory|exceeds the memory usage threshold of}
        Memory on the node (IP: ... where the
        OSError: [Errno 12] Cannot allocate memory
        MemoryError: !! {OutOfMemoryError|Pinned|cudaError}
        """,
        confirm=_HOST,
    ),
    LogRule(
        "out-of-memory",
        """
        RESOURCE_EXHAUSTED ... {out of memory|allocate|out_of_memory} !! {autotun|algorithm_picker|not a failure}
        {RuntimeError|ValueError|replica ... failed}: {RESOURCE_EXHAUSTED|Resource exhausted} !! {quota|message larger|threads}
        INTERNAL: Failed to allocate ... bytes
        Resource exhausted: {Out of memory|OOM when allocating}
        {CUDA out of memory|CUDA error: out of memory|Cuda failure ... out of memory}
        {Error:|failed:|what():} ... CUDA_ERROR_OUT_OF_MEMORY !! failed to allocate
        {cudaErrorMemoryAllocation|cuda.memory.OutOfMemoryError|torch.OutOfMemoryError|torch.cuda.OutOfMemoryError}
        OutOfMemoryError: Out of memory allocating
        {cuda runtime error (2)|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED}
        NCCL WARN Failed to CUDA {calloc|malloc}
        """,
        hints="""
        ran out of memory trying to allocate !! {not a failure|freed_by_count}
        CUDA_ERROR_OUT_OF_MEMORY
        """,
        explains=(
            *("nccl-cuda-error", "cuda-library-error", "missing-gpu"),
            *("collective-timeout", "peer-died"),
        ),
        mentions=("out of memory", "resource_exhausted: out", "resource_exhausted: failed"),
        confirm=_HOST,
    ),
    LogRule(
        "gpu-busy",
        """
        {CUDA_ERROR_DEVICE_UNAVAILABLE|cudaErrorDevicesUnavailable}
        {is/are|devices are} busy or unavailable
        """,
        confirm=_HOST,
    ),
    LogRule(
        "p2p-broken",
        """
        peer access is not supported between these two devices
        {CUDA_ERROR_PEER_ACCESS_UNSUPPORTED|cudaErrorPeerAccessUnsupported} !! Unable to enable peer
        Peer access {could not be activated|is unavailable between these devices}
        {peer mapping resources exhausted|CUDA_ERROR_TOO_MANY_PEERS} !! Unable to enable peer
        {WARN|Last error:} failed to {peer with device|open CUDA IPC handle} !! out of memory
        P2P is disabled between NVLINK connected GPUs
        p2p.cc ... WARN Cuda failure !! {out of memory|illegal memory|launch failure}
        NCCL DIAG ... p2p: only ... passed verification
        nvidia ... AMD-Vi: Event logged [IO_PAGE_FAULT
        {Verification error @ element|doesn't support faster communication broadband via P2P}
        """,
        hints="""
        {Unable to|failed to} enable peer access
        {IO_PAGE_FAULT|DMAR: [DMA ... fault}
        """,
        explains=("nccl-cuda-error", "collective-timeout", "wrong-result"),
        confirm=_P2P,
    ),
    LogRule(
        "port-in-use",
        """
        {Address already in use|EADDRINUSE} !! {NCCL INFO|RAS|retrying|tensorboard|dashboard|Note that|server socket has failed to}
        server socket has failed to listen on any local network address
        {Failed to add port to server|No address added out of total}
        """,
        hints="server socket has failed to ... Address already in use",
        explains=("coordinator-unreachable",),
    ),
    LogRule(
        "infiniband-error",
        """
        NET/IB ... Got {completion with error|completion from peer|CQE with error}
        {WARN|Last error:} Call to ibv_{create|modify|reg|alloc|post|poll|set|query_gid} ... failed
        NET/IB ... {async fatal event|encountered a fatal error}
        {IBV_WC_RETRY_EXC_ERR|Transport retry count exceeded|RETRY EXCEEDED ERROR}
        """,
        hints="""
        NET/IB ... Got async {event|error} ... {port error|fatal|catastrophic}
        Call to ibv_open_device failed
        """,
        explains=("collective-timeout", "peer-died"),
        confirm=_NODES,
    ),
    LogRule(
        "illegal-memory-access",
        """
        {an illegal memory access|an illegal instruction} was encountered
        {CUDA_ERROR_ILLEGAL_ADDRESS|cudaErrorIllegalAddress|CUDA_ERROR_ILLEGAL_INSTRUCTION}
        {CUDA_ERROR_MISALIGNED_ADDRESS|CUDA error: misaligned address}
        {CUDA_ERROR_LAUNCH_FAILED|cudaErrorLaunchFailure|unspecified launch failure}
        {device-side assert triggered|CUDA_ERROR_ASSERT|received signal CUDA_EXCEPTION_}
        """,
        confirm=_SOAK,
        follows_timeouts=True,
    ),
    LogRule(
        "wrong-result",
        """
        Out of bounds values : ... FAILED !! values : 0 OK
        Invalid value when checking the pattern at
        """,
        confirm="jaxcomm check --level full",
    ),
    LogRule(
        "node-unreachable",
        """
        {DUE TO NODE FAILURE|srun: error: Node failure on|TERM_HOST_FAIL}
        {marked dead because the detector has missed too many heartbeats|Node is not ready ... NodeLost}
        """,
        confirm=_NODES,
    ),
    LogRule(
        "job-preempted",
        """
        {DUE TO PREEMPTION|TERM_PREEMPT|PreemptionByScheduler|Preempted by pod|Preempted to accommodate}
        {Instance was preempted|compute.instances.preempted|Spot instance interruption notice}
        Pod was terminated in response to imminent node shutdown
        """,
    ),
    LogRule(
        "network-interface",
        """
        Bootstrap : no socket interface found
        {NET/Socket|NET/IB} : {no interface found|No IP interface found} !! {INFO NET}
        {no usable listening interface found|No interface found in the same subnet} !! NCCL INFO
        WARN ... Socket creation failed : Address family not supported
        connecting to address ... is neither AF_INET
        WARN ... {connect to|connect returned|connect failed|connect()} ... {No route to host|Network is unreachable|Connection timed out}
        WARN ... {connect to|connect returned} ... {Software caused connection abort|Connection refused} !! retrying
        {socketStartConnect|socketPollConnect} ... {exceeded|failed|No route to host} !! {NCCL INFO|retrying}
        {Gloo connectFullMesh failed|Unable to find address for|Unable to find interface for}
        gloo/transport/tcp ... connect [ ... {Connection refused|No route to host|Network is unreachable}
        """,
        hints="""
        Unable to resolve hostname to a (local) address
        connect returned {No route to host|Network is unreachable}
        """,
        explains=("coordinator-unreachable",),
        confirm=_NODES,
        follows_timeouts=True,
    ),
    LogRule(
        "missing-gpu",
        """
        {No CUDA GPUs are available|No visible GPU devices|no GPUs found!}
        {Error:|failure|cuInit(0) failed:} ... no CUDA-capable device is detected !! failed call to cuInit
        {cudaErrorNoDevice|cuInit(0) failed: CUDA_ERROR_NO_DEVICE|No devices were found}
        no supported devices found for platform CUDA
        """,
        hints="failed call to cuInit: ... CUDA_ERROR_NO_DEVICE",
        explains=("cpu-fallback",),
        confirm=_GPUS,
    ),
    LogRule(
        "distributed-setup",
        """
        distributed.initialize{()|} {must be called before any JAX|should only be called once}
        {ValueError|RuntimeError}: {coordinator_address should be defined|Number of processes must be defined}
        {The process id of the current process must be defined|process_id and num_processes must be nonnegative}
        {process_id must be a nonnegative int|num_processes must be a positive int|Distributed JAX not initialized}
        {Error:|Exception:} ... {Distributed system is not available|initialize it via jax.distributed.initialize}
        {Cannot automatically initialize distributed workload|cluster automatic bootstrap only supports}
        {jobs must be indexed by setting|requires mpi4py for distributed initialization}
        Could not parse coordinator IP address from
        {Unexpected task registered with task_name|Different local topology for node}
        Multiprocess computations aren't implemented on the CPU backend
        """,
        notices="Did you run your code on all TPU hosts",
        raised_in=("/jax/_src/distributed.py", "/jax/_src/clusters/"),
        confirm=_NODES,
        follows_timeouts=True,
    ),
    LogRule(
        "non-addressable-array",
        """
        {jax.Array that spans non-addressable|that are not fully addressable by this process}
        {must be a fully addressable array|input that is not fully addressable|which represents addressable devices}
        Gathering global non-fully-addressable arrays only supports
        {Cannot copy array to non-addressable device|Cannot serialize host local}
        Passing non-trivial shardings for numpy inputs is not allowed
        """,
    ),
    LogRule(
        "deleted-array",
        """
        Error: ... {Array has been deleted|Buffer has been deleted or donated|buffer has been deleted or donated}
        {Donation requested for invalid buffer|called on deleted or donated buffer|Attempt to donate the same buffer twice}
        """,
        follows_errors=True,
    ),
    LogRule(
        "checkpoint-error",
        """
        Error: {Checkpoint at ... not found|Found incomplete checkpoint at|No steps found in|No step path found}
        Error: {Checkpoint for step|Destination} ... already exists
        Error: ... {No structure could be identified for the checkpoint|was not found in the checkpoint}
        Error: ... {Checkpoint path should be absolute|Metadata file ... does not exist|Step metadata not found}
        {devices are different from the devices used to save the checkpoint|checkpoint was saved with a different topology}
        {sharding passed to deserialization should be specified|Sharding of jax.Array cannot be None}
        {on-disk value metadata tree structures do not match|is not compatible with the stored shape}
        {ArrayMetadata Store contains|No ArrayMetadata found for|Timed out waiting for array_metadatas}
        Error: ... {Error opening "zarr|Error reading local file|OCDBT database|Error writing local file}
        Error: ... {Individual parameter subdirectory not found|does not match with any registered handler}
        {Checkpoint may be malformed|copying a checkpoint without using the}
        """,
        raised_in=("/orbax/checkpoint/", "/flax/training/checkpoints.py", "/array_serialization/"),
        mentions=("tensorstore", "orbax-checkpoint-tmp"),
        follows_timeouts=True,
    ),
    LogRule(
        "sharding-mismatch",
        """
        {Received incompatible devices for|arguments must be colocated on the same device}
        {implies that the global size of its dimension|implies that array axis} ... {should be divisible by|does not evenly divide|is partitioned}
        {axis sizes that are not evenly divisible by|is not divisible by mesh axes|is incompatible with mesh_shape}
        is only valid for values of rank at least
        ValueError: One of ... was given the sharding of
        Sharding passed to {pjit|jit} does not match the sharding
        {called with input sharding(s) that|compiled for input shardings} ... {not match|disagree}
        Resource axis: ... is not found in mesh
        {Invalid host data, each dimension should match|devices connected to a single host must form a contiguous}
        Expected ... per-device arrays ... addressable by the sharding
        {ShardingTypeError:|DuplicateSpecError:|input and target sharding should have the same set of devices}
        """,
        raised_in=("/jax/_src/sharding", "/jax/_src/named_sharding.py"),
        mentions=("partitionspec(", "namedsharding("),
    ),
    # It has no phrases: it is an exception of the program's own, on some ranks of a job.
    LogRule("application-error", follows_timeouts=True),
    LogRule(
        "cpu-fallback",
        """
        {CUDA-enabled jaxlib is not installed|No GPU/TPU found, falling back to CPU}
        {CUDA backend failed to initialize|but no GPU backend was provided}
        {no GPU|no GPUs} {detected|found|available} ... {be using|falling back to|running on} CPU
        Unknown backend{: 'gpu' requested| cuda| gpu}
        RuntimeError: Unable to initialize backend 'cuda' ... not in the list of known backends
        """,
        confirm=_GPUS,
        vague=True,
    ),
    LogRule(
        "mesh-size-mismatch",
        """
        Number of {devices|slices} ... must {equal|be >=} the product of {|dcn_}mesh_shape
        {number of devices in physical mesh ... does not match|Failed to find assignment for logical_axis_index}
        requires ... {logical devices|replicas}, but only ... XLA devices are available
        {Number of devices per slice ... does not match the product|len(shards) = ... must equal len(devices)}
        Leading axis size of input to pmapped function must equal the number of local devices
        was exported for ... devices and is called in a context with
        """,
        raised_in=("/jax/_src/mesh_utils.py", "/experimental/mesh_utils.py", "devices()).reshape("),
        confirm=_GPUS,
    ),
    LogRule(
        "cuda-graph-error",
        """
        Failed to {update|instantiate|launch|create|capture} {CUDA|gpu} graph
        Failed to {add|create} ... to a CUDA graph
        Failed to {set|clone} CUDA graph
        {CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE|CUDA_ERROR_STREAM_CAPTURE_|cudaErrorStreamCapture|CaptureGpuGraph failed}
        """,
        mentions=("command_buffer.cc", "command buffer", "gpu_graph", "cuda_graph", "cuda graph"),
        confirm=_VERIFY,
        follows_timeouts=True,
    ),
    LogRule(
        "cuda-library-error",
        """
        {DNN library initialization failed|Could not create cudnn handle|DNN library is not found}
        {failed to create cublas handle|Failed to initialize BLAS|Attempting to perform BLAS operation using}
        {No BLAS support for stream|No BLAS support in stream|Unable to get Blas support}
        {cuSolver internal error|cuSolver has not been initialized|gpusolverDnCreate(&handle) failed}
        {Failed to make cuFFT|Failed to create cuFFT|Failed to determine best cudnn convolution algorithm}
        {Error:|failed:|failure:} ... {CUDNN|CUBLAS|CUSOLVER|CUSPARSE}_STATUS_{INTERNAL_ERROR|NOT_INITIALIZED|EXECUTION_FAILED}
        """,
        mentions=(
            *("cuda_dnn.cc", "cuda_blas", "cuda_fft.cc", "rocm_blas", "rocm_dnn.cc"),
            *("cudnn", "cublas", "cusolver", "cusparse", "cufft"),
        ),
        confirm=_GPUS,
        vague=True,
        follows_timeouts=True,
    ),
    LogRule(
        "xla-internal-error",
        """
        RET_CHECK failure
        All buffers must have the same element type and count
        {xla/|/xla} ... Check failed: !! {coordination|distributed/|rendezvous|pthread|CUDA_|cuda_|dnn_support|Synchronize|BlockHost|stream_executor}
        {spmd_partitioner|hlo_instruction|shape_util|shape.h|shape.cc|hlo_sharding|layout_util|hlo_computation|hlo_module|literal.cc|ir_emitter|algebraic_simplifier} ... Check failed
        {INTERNAL|INVALID_ARGUMENT|FAILED_PRECONDITION}: ... {during context [|Failed after}
        INTERNAL: ... {hlo verifier|Autotuning failed|No valid config found|All algorithms tried for|Failed to compile Triton}
        {INTERNAL: ptxas exited with non-zero error code|INTERNAL: Mosaic failed to compile|Redzone mismatch in}
        LLVM ERROR: !! {out of memory|pthread|IO failure}
        """,
        # The stack of a process that died, or was ended, while it compiled.
        hints="@ 0x ... xla::{Hlo|spmd::|gpu::IrEmitter|gpu::GpuCompiler|cpu::CpuCompiler}",
        explains=("crash",),
        mentions=("hlo_verifier", "spmd_partitioner", "autotuner", "ir_emitter", "triton kernel"),
        confirm=_VERIFY,
        follows_timeouts=True,
    ),
    LogRule(
        "crash",
        """
        {Segmentation fault|segfault at|Caught signal 11|Caught signal 7|exited on signal 11|failed (exitcode: -11)} !! set_dumpable
        Fatal Python error: {Bus error|Illegal instruction}
        {Bus error|Illegal instruction} (core dumped)
        {double free or corruption|free(): invalid|malloc(): corrupted|corrupted size vs. prev_size}
        {corrupted double-linked list|stack smashing detected|munmap_chunk(): invalid|Mutex corrupt}
        {Floating point exception|Trace/breakpoint trap} (core dumped)
        *** {SIGSEGV|SIGBUS|SIGILL} {received|(@}
        {received|terminated with|stop reason =} signal {SIGSEGV|SIGBUS|SIGILL|SIGFPE}
        Signal ... {(SIGSEGV)|(SIGBUS)|(SIGILL)|(SIGFPE)} received by PID
        Process ... of user ... dumped core
        #0 0x ... ncclShm{Open|Setup|Allocate}
        """,
        confirm=_VERIFY,
        follows_timeouts=True,
        follows_errors=True,
    ),
    LogRule(
        "job-time-limit",
        """
        {DUE TO TIME LIMIT|PBS: job killed: walltime|TERM_RUNLIMIT}
        {Job was active longer than specified deadline|Pod was active on the node longer than the specified deadline}
        """,
        follows_timeouts=True,
        follows_errors=True,
    ),
    LogRule(
        "nccl-cuda-error",
        """
        {NCCL_ERROR_UNHANDLED_CUDA_ERROR|unhandled cuda error|ncclUnhandledCudaError}
        NCCL WARN Cuda failure
        """,
        confirm=_P2P,
        vague=True,
        follows_timeouts=True,
    ),
    LogRule(
        "coordinator-unreachable",
        """
        Barrier timed out ... PjRT_Client_Connect
        {RPC:|while calling} / ... CoordinationService/RegisterTask
        Failed to connect to distributed JAX controller
        {Connect() timed out after|Barrier timed out ... Wait_for_all_tasks_to_register}
        {Getting local topologies failed|as cluster registration failed|agent failed to register with the leader} !! will try again
        {The client socket has timed out after|The client socket has failed to connect to any}
        {Timed out initializing process group in store based barrier|RendezvousTimeoutError}
        Timed out after ... waiting for clients
        {RendezvousConnectionError|RuntimeError: connect() timed out|connect() timed out. Original timeout}
        Failed to connect to GCS ... within
        """,
        mentions=("failed to connect to all addresses",),
        confirm=_NODES,
        vague=True,
        follows_timeouts=True,
    ),
    LogRule(
        "peer-died",
        """
        {Connection closed by peer|Connection closed by remote peer|Connection reset by peer} !! {retry|NCCL INFO|wandb}
        {heartbeat timeout. This indicates|stopped sending heartbeats}
        {remote process exited or there was a network error|ncclRemoteError}
        {Failed to send RPC to coordination service|tried to connect with a different incarnation}
        {Leader incarnation ID mismatch|Shutdown barrier in coordination service has failed|Shutdown barrier has failed} !! timed out
        {The actor died unexpectedly|The worker died unexpectedly|A worker died or was killed}
        {failed to recv, got 0 bytes|TCPStore server has shut down too early}
        {Signal 9 (SIGKILL) received|terminated with signal SIGKILL|exited on signal 9}
        failed (exitcode: -9)
        {is killed by signal: Killed|died with <Signals.SIGKILL|exits with return code = -9}
        srun: error ... Killed
        """,
        confirm=_NODES,
        vague=True,
        follows_timeouts=True,
    ),
    LogRule(
        "collective-timeout",
        """
        Watchdog caught collective operation timeout
        {Received a dump signal due to a collective timeout|watchdog got stuck for}
        Timed out waiting ... ms for {recv|send} operation to complete
        Termination timeout ... exceeded
        failed to pass monitoredBarrier
        {Barrier timed out|GetKeyValue() timed out}
        {Wait timeout|Socket Timeout} ... {ncclUniqueId|store}
        retrieving ncclUniqueId from ... timeout
        {Collective operation timed out|NCCL communicator ... timed out|NCCL timeout in:}
        Timed out while waiting for async_{write|commit}_complete barrier
        Timeout at NCCL work:
        Failed to disconnect from coordination service ... DEADLINE_EXCEEDED
        """,
        confirm=_P2P,
        vague=True,
    ),
    LogRule(
        "non-finite-loss",
        """
        Error: ... {loss is nan|nan loss|loss became nan|non-finite loss|NaN in loss}
        Aborting training due to {NaN|Inf} loss
        FloatingPointError: invalid value ({nan|inf}) encountered
        """,
        confirm=_VERIFY,
    ),
    LogRule(
        "autotuning-mismatch",
        notices="""
        {Results do not match the reference|Results mismatch between different convolution}
        buffer_comparator.cc ... Difference at
        """,
        confirm=_VERIFY,
    ),
)
BY_CAUSE = {rule.cause: rule for rule in RULES}
