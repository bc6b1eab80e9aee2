"""The catalog of causes. Each is a row here, and root causes come before their consequences."""

from dataclasses import dataclass
from typing import Any

from jaxcomm.core.report import Finding, Severity, Status


@dataclass(frozen=True)
class Cause:
    """Why something failed, what to do about it, and how the judge treats it."""

    id: str
    advice: str
    symptom: str = ""  # ends a sentence such as "device 3 ..."
    in_a_log: str = ""  # the summary of jaxcomm explain, where the id is not enough
    advice_for_a_case: str = ""  # where jaxcomm verify has other advice
    advice_for_a_log: str = ""  # where jaxcomm explain has other advice

    no_verdict: bool = False  # it says nothing of the machine
    ours: bool = False  # it is a failure or a limit of jaxcomm, and never a regression
    may_be_meant: bool = False  # it may be intended, so its finding shows how to allow it
    wrong_values: bool = False  # the work finished, with a wrong result
    stall: bool = False  # the work did not finish, and experiments can tell the device or link
    loses_the_worker: bool = False  # it ends the worker, so later checks avoid the culprit
    dead_card: bool = False  # the card runs nothing more, and its peers wait for it in vain
    curable_on_the_host: bool = False  # a setting may cure it, although no device is at fault
    refuses_a_mix: bool = False  # XLA's refusal of mixed GPU models may look like this

    stops_jax: bool = False  # as a prediction, it is disproved if JAX starts
    matters_on_cpu: bool = False  # even where the user has asked for no GPU
    ignored_in_workers: bool = False  # jaxcomm check has better evidence than a worker's log
    only_if_raised: bool = False  # XLA also logs it when it recovers
    of_the_network: bool = False
    unspecific: bool = False  # between two nodes, the network is its likeliest reason

    @property
    def status(self) -> Status:
        """Returns the status of a result that failed for this cause."""
        return "error" if self.no_verdict else "fail"


DOES_NOT_RUN = ("command-failed", "broken-case")  # the user's own code
CAUSES = (
    Cause(
        "node-unreachable",
        "See that the node is up, has this Python and jaxcomm at the same path, and can connect to "
        "the machine that runs jaxcomm. --interface chooses the network.",
        in_a_log="a node of the job failed",
        ignored_in_workers=True,
        advice_for_a_log=(
            "Ask the scheduler which node failed and why (sacct -j JOB -o nodelist, sinfo -R), and "
            "read that node's kernel log. Test it before it takes jobs again."
        ),
    ),
    Cause(
        "gpu-lost",
        "Take the node out of service and power-cycle it. Look for Xid 79 and PCIe errors in "
        "dmesg; if it happens again, check the card's seating, power and cooling.",
        symptom="is lost",
        dead_card=True,
    ),
    Cause(
        "driver-library-mismatch",
        "The driver was upgraded while its old kernel module was loaded: reboot. In a container, "
        "remove any libcuda or libnvidia-ml that the image brings along.",
    ),
    Cause(
        "container-lost-gpus",
        "Restart the container. It lost access to its GPUs, most often when systemd reloaded on "
        "the host: give it the /dev/nvidia* devices explicitly, or use CDI.",
    ),
    Cause(
        "driver-unavailable",
        "Run nvidia-smi. On a host, install or load the NVIDIA driver (modprobe nvidia nvidia-uvm; "
        "dmesg says why it fails). A container must be started, or restarted, with its GPUs.",
        stops_jax=True,
    ),
    Cause(
        "gpu-needs-reset",
        "End the jobs on the card and run nvidia-smi -r on it, or reboot the node.",
    ),
    Cause(
        "gpu-reading-failed",
        "Look for Xid errors in dmesg, and reset the card (nvidia-smi -r) or reboot. If only the "
        "fan or the power cannot be read, the card may still compute well: run jaxcomm check.",
    ),
    Cause(
        "ecc-error",
        "End the jobs on the card and reset it (nvidia-smi -r), so that bad memory is retired. If "
        "remapping has failed or the errors return, have the card replaced.",
        symptom="has an uncorrectable memory error",
        dead_card=True,
    ),
    Cause(
        "pcie-error",
        "Take the node out of service. lspci -s ADDRESS names the device; have it, its riser and "
        "its slot checked.",
        in_a_log="the kernel reports a fatal PCIe error",
        ignored_in_workers=True,
    ),
    Cause(
        "fabric-manager",
        "Start the service nvidia-fabricmanager, of exactly the driver's version, and read "
        "/var/log/fabricmanager.log. CUDA cannot start until the fabric is up.",
        stall=True,
    ),
    Cause(
        "mnnvl-unavailable",
        "Start nvidia-imex on every node, and give the job a channel in "
        "/dev/nvidia-caps-imex-channels; in Kubernetes, a ComputeDomain. NCCL_MNNVL_ENABLE=0 gets "
        "round it, without NVLink between nodes.",
        symptom="cannot use NVLink between nodes",
        in_a_log="NVLink between nodes (MNNVL) is there, but IMEX is not set up",
    ),
    Cause(
        "compute-prohibited",
        "As root, allow CUDA on the card again: nvidia-smi -i UUID -c DEFAULT.",
    ),
    Cause(
        "driver-too-old",
        "Upgrade the driver, or install the extra for an older CUDA: cuda12 needs driver 525, and "
        "cuda13 needs 580.",
        stops_jax=True,
    ),
    Cause(
        "unsupported-gpu-arch",
        "Hide the card with CUDA_VISIBLE_DEVICES, or install builds that support it. The cuda12 "
        "extra goes back to compute capability 5.2; very new cards need a recent JAX.",
        refuses_a_mix=True,
    ),
    Cause(
        "jax-plugin-mismatch",
        "Upgrade them together: pip install -U 'jax[cuda12]' (or cuda13, or plain jax), after "
        "uninstalling any jax-cuda* packages that are left over.",
        stops_jax=True,
        matters_on_cpu=True,
    ),
    Cause(
        "cudnn-mismatch",
        "An older cuDNN is found first. Unset LD_LIBRARY_PATH, or reinstall nvidia-cudnn at the "
        "version that JAX's plugin asks for.",
    ),
    Cause(
        "cuda-library-missing",
        "A CUDA library is absent, or an older one is found first. Unset LD_LIBRARY_PATH, and "
        "reinstall the libraries with pip install -U 'jax[cuda12]' (or cuda13).",
    ),
    Cause(
        "bad-xla-flag",
        "Remove or correct that flag in XLA_FLAGS. XLA ends the process on any flag that it does "
        "not know, and flags come and go between JAX releases.",
    ),
    Cause(
        "broken-install",
        "Mend the Python environment; no device is at fault. Install jax, jaxlib, flax and optax "
        "together in a fresh virtual environment, so that pip picks versions that fit.",
        no_verdict=True,
    ),
    Cause(
        "unsupported-accelerator",
        "jaxcomm check tests NVIDIA GPUs only, so this says nothing of the machine. "
        "--platform cpu tests the installed JAX on virtual CPU devices.",
        no_verdict=True,
    ),
    Cause(
        "cpu-fallback",
        "Jobs here would silently run on the CPU. Mend the reason above; JAX's CUDA plugin comes "
        "with pip install -U 'jax[cuda12]', and a stray LD_LIBRARY_PATH can hide its libraries.",
        in_a_log="JAX found no GPU backend",
        ignored_in_workers=True,
    ),
    Cause(
        "missing-gpu",
        "Compare with nvidia-smi -L. Check CUDA_VISIBLE_DEVICES and JAX_PLATFORMS, that JAX is "
        "installed with a CUDA extra, and that a container was started with its GPUs.",
    ),
    Cause(
        "not-as-ordered",
        "Compare nvidia-smi -L with the order, and see that CUDA_VISIBLE_DEVICES hides no card. "
        "--expect gives the cards of one node, each model by words of its name.",
    ),
    Cause(
        "invalid-device-ordinal",
        "Ordinals count from 0 among the visible GPUs. In CUDA_VISIBLE_DEVICES, list each card "
        "once, best by the UUID that nvidia-smi -L prints.",
    ),
    Cause(
        "mixed-gpu-models",
        "No card is at fault. Give each job, or each pipeline stage, GPUs of one model.",
        symptom="is refused by XLA",
        refuses_a_mix=True,
        may_be_meant=True,
    ),
    Cause(
        "nccl-missing",
        "Install CuPy and NCCL for your CUDA: pip install -U 'cupy-cuda12x>=13.6' "
        "nvidia-nccl-cu12, or 'cupy-cuda13x>=13.6' nvidia-nccl-cu13. An older CuPy may not find "
        "NCCL. If your jobs never use CuPy, leave its checks out: "
        "--skip 'p2p.*' --skip 'reshard.*' --skip '*.processes*' --skip mixed.pipeline.",
    ),
    Cause(
        "nccl-version-mismatch",
        "Load one NCCL, the one that the framework was built for, on every node. Look at "
        "LD_LIBRARY_PATH and LD_PRELOAD; jaxcomm inventory shows the library that is found.",
    ),
    Cause(
        "rank-not-in-group",
        "Name a root that is in the group. PyTorch takes its global rank, and NCCL its rank within "
        "the communicator.",
    ),
    Cause(
        "duplicate-gpu",
        "Give each rank a GPU of its own. MIG slices of one card count as one GPU.",
    ),
    Cause(
        "collective-mismatch",
        "Every rank must run the same operations, of the same sizes and types, in the same order.",
        in_a_log="ranks ran different collectives, or different sizes",
    ),
    Cause(
        "gpu-busy",
        "Wait for that job, or leave the card out with CUDA_VISIBLE_DEVICES. Checks on a busy card "
        "may be slow or run out of memory.",
    ),
    Cause(
        "out-of-memory",
        "Free memory on the device, or wait for the job that holds it: nvidia-smi lists the "
        "processes. This does not show a fault in the hardware.",
        advice_for_a_case=(
            "Shard it over more devices, donate its state, or rematerialise its largest buffers. "
            "If it fitted before, nvidia-smi shows whether another job holds the card."
        ),
        symptom="runs out of memory",
        in_a_log="a GPU ran out of memory",
        only_if_raised=True,
    ),
    Cause(
        "open-file-limit",
        "Raise the limit on open files: ulimit -n, or docker run --ulimit nofile=65536.",
        in_a_log="the job ran out of file descriptors",
        no_verdict=True,
    ),
    Cause(
        "process-limit",
        "Raise the limit on processes and threads (ulimit -u, or the container's pids limit), or "
        "start fewer on each node.",
        in_a_log="the job could not start another thread",
        no_verdict=True,
    ),
    Cause(
        "host-out-of-memory",
        "Ask the scheduler for more memory, or use fewer data-loading workers. This is the host's "
        "memory, not a GPU's; dmesg names the process that was killed.",
        in_a_log="the host ran out of memory",
    ),
    Cause(
        "p2p-broken",
        "Try NCCL_P2P_DISABLE=1. For a lasting cure, turn off ACS and the IOMMU, or use GPUs for "
        "which nvidia-smi topo -p2p r shows OK.",
        stall=True,
    ),
    Cause(
        "infiniband-error",
        "Check the port and the path to the peer that is named (ibstat, ib_write_bw), and that the "
        "peer was alive. On RoCE, check NCCL_IB_GID_INDEX and NCCL_IB_HCA; also see ulimit -l.",
        stall=True,
        of_the_network=True,
    ),
    Cause(
        "port-in-use",
        "Choose a free port, or end the earlier job that holds it: ss -ltnp names it.",
        of_the_network=True,
    ),
    Cause(
        "illegal-memory-access",
        "This is usually a bug in a kernel or an index out of range: find it with "
        "CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer. Suspect a card if it is always the same.",
        stall=True,
    ),
    Cause(
        "application-error",
        "Mend that exception. The other ranks only waited for this one.",
        in_a_log="the program itself raised an exception",
    ),
    Cause(
        "job-preempted",
        "The machine is not at fault. Resume from the last checkpoint, and save one on SIGTERM; "
        "errors after this line come from the job's end.",
        in_a_log="the scheduler took the job's nodes away",
        ignored_in_workers=True,
    ),
    Cause(
        "job-time-limit",
        "The job ran out of time. If its output had stopped long before, it hung: next time, take "
        "every rank's stack (py-spy dump) while it hangs, and test the links.",
        in_a_log="the scheduler ended the job at its time limit",
        ignored_in_workers=True,
    ),
    Cause(
        "distributed-setup",
        "Call jax.distributed.initialize() once in every process, before anything else uses JAX, "
        "imports included. Without a launcher that JAX knows, give it the coordinator's address, "
        "the number of processes, and a different id in each.",
        in_a_log="jax.distributed was not set up as it must be",
        ignored_in_workers=True,
    ),
    Cause(
        "mesh-size-mismatch",
        "Compare the mesh's shape with jax.device_count(). If devices are missing, see "
        "CUDA_VISIBLE_DEVICES, and that every process calls jax.distributed.initialize().",
        in_a_log="the program wants another number of devices than JAX has",
        ignored_in_workers=True,
    ),
    Cause(
        "sharding-mismatch",
        "No device is at fault. Put all arguments on one mesh, with the shardings that the "
        "function expects, and pad each sharded dimension to a multiple of its mesh axes.",
        in_a_log="an array's sharding does not fit its shape, the mesh or the other arrays",
        ignored_in_workers=True,
    ),
    Cause(
        "non-addressable-array",
        "A process holds only its own shards. Read an array with "
        "multihost_utils.process_allgather or .addressable_shards, and make one with "
        "jax.make_array_from_process_local_data.",
        in_a_log="a process used shards that are on another process's devices",
        ignored_in_workers=True,
    ),
    Cause(
        "deleted-array",
        "Use the function's result, not the argument that it was given; or copy that first, or "
        "leave it out of donate_argnums.",
        in_a_log="an array was used after it had been donated or deleted",
        ignored_in_workers=True,
    ),
    Cause(
        "checkpoint-error",
        "See that all processes reach the same folder and that the last save finished. To restore "
        "on other devices or into another model, give Orbax a target with the shapes and "
        "shardings wanted.",
        in_a_log="a checkpoint could not be saved or restored",
        ignored_in_workers=True,
    ),
    Cause(
        "non-finite-loss",
        "If it happens at the same step each time, suspect the model or its data, and find the "
        "operation with JAX_DEBUG_NANS=1. If only when sharded, or since an upgrade, verify the "
        "script. If only on one node, run jaxcomm burn there.",
        in_a_log="the loss is NaN or infinite",
        ignored_in_workers=True,
    ),
    Cause(
        "xla-internal-error",
        "XLA failed one of its own checks. Try the newest JAX, without XLA_FLAGS. jaxcomm verify "
        "-- COMMAND tells whether the program fails only when sharded, and saves it for a bug "
        "report.",
        in_a_log="XLA's compiler or runtime failed",
        ignored_in_workers=True,
    ),
    Cause(
        "autotuning-mismatch",
        "XLA tried kernels that gave different results, and cannot know which is right. jaxcomm "
        "verify -- COMMAND compares the program that it chose with a reference.",
        in_a_log="XLA's kernels for one operation disagree",
        ignored_in_workers=True,
    ),
    Cause(
        "cuda-graph-error",
        "Turn CUDA graphs off with XLA_FLAGS=--xla_gpu_enable_command_buffer= (nothing after the "
        "sign), and try the newest JAX. jaxcomm verify -- COMMAND shows whether the results are "
        "then right.",
        in_a_log="XLA could not build or run a CUDA graph",
        ignored_in_workers=True,
    ),
    Cause(
        "cuda-library-error",
        "Usually the card has no memory left for the library, or another version of it is found "
        "first. Try XLA_PYTHON_CLIENT_PREALLOCATE=false, keep TensorFlow and PyTorch off the GPU, "
        "and unset LD_LIBRARY_PATH.",
        in_a_log="cuDNN, cuBLAS or another CUDA library failed, and the log does not say why",
        ignored_in_workers=True,
    ),
    Cause(
        "nccl-topology",
        "NCCL could not make sense of the machine's layout. Unset NCCL_TOPO_FILE or use the one "
        "for this machine type, see that /sys is mounted, and try a newer NCCL.",
        in_a_log="NCCL could not read the machine's topology",
        ignored_in_workers=True,
    ),
    Cause(
        "missing-reduction",
        "No device is at fault. In that shard_map, look for a psum, pmean or all_gather that is "
        "missing or over the wrong axis, and leave its replication check (check_vma) on.",
    ),
    Cause(
        "unequal-arguments",
        "Neither a device nor the compiler is at fault. JAX takes these arguments to be the same "
        "on every device and in every process. Make them from one seed and one checkpoint, or "
        "broadcast them from process 0; if they are data, shard them.",
    ),
    Cause(
        "duplicate-data",
        "The batch is smaller than it seems. Give each process its own part of the data, by "
        "jax.process_index(), and do not tile a batch over the devices.",
        may_be_meant=True,
    ),
    Cause(
        "unexpected-result",
        "No device is at fault. Inside a shard_map or pmap the code sees one shard, so compare "
        "what it does there with what expected does to the whole.",
    ),
    Cause(
        "mesh-dependent",
        "No device is at fault, but the same job on another number of devices would compute "
        "something else. Fix the mistake that is named. Where the code has the mesh's size as a "
        "number, use jax.lax.axis_size.",
        may_be_meant=True,
    ),
    Cause(
        "non-finite",
        "If the reference gives it too, mend the data or the operation that is named, or lower the "
        "learning rate. Otherwise rerun with --steps, so that every call is judged.",
        may_be_meant=True,
    ),
    Cause(
        "nccl-bug",
        "No card is at fault. Install another release of NCCL, and report the bug to NVIDIA/nccl "
        "with the JSON report and the command that repeats it.",
        symptom="gives wrong values",
        wrong_values=True,
    ),
    Cause(
        "compiler-bug",
        "No card is at fault. Try another JAX release, and report the bug to JAX with the JSON "
        "report and the command that repeats it.",
        symptom="gives wrong values",
        advice_for_a_case=(
            "No card is at fault. Find a release that is right (jaxcomm bisect), and report the "
            "case to JAX."
        ),
        wrong_values=True,
    ),
    Cause(
        "wrong-result",
        "Do not train here until this is explained. Keep jobs off the part that is named, look "
        "for Xid errors in dmesg, and run the vendor's diagnostics on it.",
        symptom="gives wrong values",
        in_a_log="a collective gave wrong values",
        advice_for_a_case=(
            "Run the case with --platform cpu. If it is wrong there too, the compiler is at fault. "
            "If not, run jaxcomm check, which tells a bad card or link from a bug in the GPU "
            "compiler."
        ),
        wrong_values=True,
        unspecific=True,
    ),
    Cause(
        "memory-leak",
        "No card is at fault, but a long job would run out of memory. Try another release of JAX "
        "or CuPy, and report the leak with the JSON report.",
        symptom="leaks device memory",
    ),
    Cause(
        "not-sharded",
        "The program did not run where or how it was asked to, so its numbers prove nothing "
        "about the devices. Run again without XLA_FLAGS and JAX_* settings, then try another "
        "JAX release.",
        symptom="is not sharded as asked",
        advice_for_a_case="Name mesh axes in the shardings of its arguments or of its result.",
        may_be_meant=True,
    ),
    Cause(
        "nccl-cuda-error",
        "A CUDA call inside NCCL failed; NCCL's own warning says which. Check that the libnccl in "
        "jaxcomm inventory is built for this CUDA, and that the driver is new enough for it.",
        symptom="fails in NCCL",
        stall=True,
    ),
    Cause(
        "runtime-error",
        "The message is JAX's own. If every device shows it, look at the software and its "
        "settings before the hardware.",
        symptom="raises an error",
        stall=True,
        unspecific=True,
    ),
    Cause(
        "crash",
        "Read the worker's log and stack. SIGKILL usually comes from the kernel's out-of-memory "
        "killer or a scheduler; dmesg shows those kills, and Xid errors.",
        symptom="crashes its worker",
        in_a_log="a process crashed",
        ignored_in_workers=True,
        advice_for_a_log=(
            "Run again with PYTHONFAULTHANDLER=1 for the stack, and look at dmesg. If it is inside "
            "XLA, try another JAX release; jaxcomm verify -- COMMAND names the program."
        ),
        stall=True,
        loses_the_worker=True,
    ),
    Cause(
        "hang",
        "Between GPUs, the usual cause is peer-to-peer traffic that never arrives. On a machine "
        "that is merely overloaded, raise --timeout.",
        symptom="hangs",
        stall=True,
        loses_the_worker=True,
        unspecific=True,
    ),
    Cause(
        "coordinator-unreachable",
        "Start as many processes as the job expects, and read the logs of those that are missing. "
        "Check that every node reaches the coordinator's address and port, with no proxy between.",
        in_a_log="not all processes reached the coordinator",
        ignored_in_workers=True,
    ),
    Cause(
        "peer-died",
        "The cause is in the log of the rank that died first. If it left none, it was killed: look "
        "for the out-of-memory killer or an Xid in dmesg, and at the scheduler's events.",
        in_a_log="a process of the job died",
        ignored_in_workers=True,
    ),
    Cause(
        "collective-timeout",
        "Some rank did not arrive: read the log and the stack (py-spy dump) of one that reports no "
        "time-out. If all arrived, test the links. A longer time-out rarely helps.",
        in_a_log="a collective timed out",
        ignored_in_workers=True,
    ),
    Cause(
        "unknown",
        "Start from that error. If other ranks have logs, or dmesg has lines from that time, "
        "explain them together; NCCL_DEBUG=WARN makes NCCL give its reasons.",
        in_a_log=(
            "the job failed, for a reason that jaxcomm does not know; this is its first error"
        ),
    ),
    Cause(
        "output-flood",
        "Turn off verbose logging (TF_CPP_VMODULE, TF_CPP_MAX_VLOG_LEVEL, NCCL_DEBUG=TRACE), or "
        "read the end of the log for the message that repeats.",
        symptom="floods its log",
    ),
    Cause(
        "slow",
        "Compare the link's width and generation under load, and its NVLink state, with those of "
        "the other cards (jaxcomm inventory). Make sure that no other job was using it.",
        symptom="is slow",
    ),
    Cause(
        "nvlink-error",
        "Compare the cards with nvidia-smi nvlink -s, and look for Xid 74 in dmesg. Reset the "
        "card; if links stay down, have it or its bridge reseated.",
        stall=True,
    ),
    Cause(
        "pcie-degraded",
        "Reseat the card or its riser, and check the slot's lanes in the firmware.",
    ),
    Cause(
        "inforom-corrupted",
        "The card keeps its record of memory errors there, so do not trust its counts. If the "
        "warning outlasts a power cycle, ask the vendor to repair or replace the card.",
    ),
    Cause(
        "not-understood",
        "Read those lines yourself; jaxcomm explain reads logs and dmesg. For the cards, ask for "
        "the whole output of nvidia-smi -q -x.",
    ),
    Cause(
        "ecc-disabled",
        "A memory error would go into the results unseen. As root, nvidia-smi -i UUID -e 1, and "
        "then reset the card.",
        may_be_meant=True,
    ),
    Cause(
        "socket-fallback",
        "Traffic between nodes is many times slower than it could be. See that ibv_devinfo shows "
        "an active port where the job runs, that libibverbs is installed there, and that "
        "NCCL_IB_DISABLE, NCCL_IB_HCA and NCCL_NET allow it.",
        of_the_network=True,
    ),
    Cause(
        "power-capped",
        "The card is slower than its data sheet says. Restore the default limit (nvidia-smi -pl), "
        "and look for a cap in the BMC or in a start-up script.",
        may_be_meant=True,
    ),
    Cause(
        "gpu-throttled",
        "Check the card's cooling and power supply: nvidia-smi -q -d PERFORMANCE.",
    ),
    Cause(
        "iommu-enabled",
        "PCIe peer-to-peer is not supported with a translating IOMMU on bare metal. Boot with "
        "iommu=pt, or turn the IOMMU (VT-d, AMD-Vi) off in the firmware.",
    ),
    Cause(
        "acs-enabled",
        "Turn ACS off in the firmware, or for one boot as root on each bridge: "
        "setpci -s BRIDGE ECAP_ACS+0x6.w=0000.",
    ),
    Cause(
        "mig-enabled",
        "MIG slices cannot form a mesh or use NCCL with each other. Choose one by its UUID in "
        "CUDA_VISIBLE_DEVICES, or turn MIG off: nvidia-smi -i UUID -mig 0.",
        may_be_meant=True,
    ),
    Cause(
        "mixed-cuda-packages",
        "Keep the packages of one CUDA version, and reinstall those after removing the others: "
        "both versions of NCCL and cuDNN install into the same folders.",
        matters_on_cpu=True,
    ),
    Cause(
        "network-interface",
        "Set NCCL_SOCKET_IFNAME (and GLOO_SOCKET_IFNAME) to an interface that ip addr shows and "
        "that reaches the other nodes, and see that no firewall is in the way.",
        stall=True,
        of_the_network=True,
    ),
    Cause(
        "shm-too-small",
        "NCCL may need shared memory between GPUs. Give it 1 GB or more: docker run --shm-size=1g, "
        "or in Kubernetes an emptyDir with medium Memory on /dev/shm.",
        curable_on_the_host=True,
    ),
    Cause(
        "memlock-limit",
        "Lift the limit: ulimit -l unlimited, or docker run --ulimit memlock=-1.",
        of_the_network=True,
    ),
    Cause(
        "disk-full",
        "Free space there, or point TMPDIR at a folder that has some.",
        matters_on_cpu=True,
    ),
    Cause(
        "node-drift",
        "Give all nodes the same image, driver and settings, or leave those nodes out.",
        may_be_meant=True,
    ),
    Cause(
        "risky-setting",
        "Unset it, unless the job is known to need it.",
        may_be_meant=True,
    ),
    Cause(
        "ineffective-setting",
        "They set no time-out for JAX, which waits in NCCL for ever by default. Use "
        "XLA_FLAGS=--xla_gpu_nccl_termination_timeout_seconds=300 instead.",
    ),
    Cause(
        "ecc-history",
        "Nothing, unless the count grows: none is from this boot.",
    ),
    Cause(
        "extra-gpu",
        "Correct --expect-gpus, or hide the other GPUs with CUDA_VISIBLE_DEVICES.",
        may_be_meant=True,
    ),
    Cause(
        "check-vanished",
        "Run both sides with the same options and cases. If they were, the new software refuses "
        "or cannot run what the old one ran.",
    ),
    Cause(
        "values-changed",
        "If the program, its data and its seeds are the same, an upgrade changed its numbers: stay "
        "on the old release until you know which is right. jaxcomm bisect finds the release.",
        may_be_meant=True,
    ),
    Cause(
        "does-not-compile",
        "If the error is about what the program asks of that card, such as a number type, change "
        "that. Otherwise find a release that compiles it (jaxcomm bisect), and report it to JAX.",
    ),
    Cause(
        "not-compiled",
        "This says nothing of the program. gate and bisect install XLA's GPU compiler themselves. "
        "A program with a callback, or with a kernel of cuDNN's, needs a real card.",
        no_verdict=True,
        ours=True,
        may_be_meant=True,
    ),
    Cause(
        "memory-grew",
        "See that your job still fits. jaxcomm bisect finds the release that needs more.",
        may_be_meant=True,
    ),
    Cause(
        "slower-step",
        "Profile a step on both sides. jaxcomm bisect finds the release that is slower.",
        may_be_meant=True,
    ),
    Cause(
        "slower-compile",
        "JAX's persistent compilation cache spares later runs that time. jaxcomm bisect finds the "
        "release that is slower.",
        may_be_meant=True,
    ),
    Cause(
        "worse-than-before",
        "For times, run both again on an idle machine. For memory, see that your real program "
        "still fits.",
    ),
    Cause(
        "launcher-failed",
        "No node answered, so none is blamed. Try the launcher by hand with a command such as "
        "hostname, and choose a network that the nodes reach with --interface.",
        no_verdict=True,
    ),
    Cause(
        "cache-refused",
        "The checks ran without the cache. Give --cache a folder that only you or root can write "
        "to, in folders of which the same holds.",
        no_verdict=True,
    ),
    Cause(
        "bad-range",
        "Name two releases that install and run the case, one right and one wrong. Add what the "
        "case imports with --with.",
        no_verdict=True,
    ),
    Cause(
        "command-mismatch",
        "Run the same command of the same jaxcomm on every node. Only the outputs, --logs, "
        "--node-rank, --coordinator and --interface may differ.",
        no_verdict=True,
    ),
    Cause(
        "not-comparable",
        "Make a new baseline, with the options of this run.",
        no_verdict=True,
    ),
    Cause(
        "weak-reference",
        "Check a smaller part of the function, or the same function in float32, as well.",
    ),
    Cause(
        "state-changed",
        "The verdict stands, but the script's later numbers may differ from a plain run's. Pass "
        "such values to the function as arguments.",
    ),
    Cause(
        "not-replayed",
        "Make the room that is lacking, with a smaller batch or another TMPDIR, and run every "
        "process of the job under jaxcomm. Until then, an error that is in all replicas shows "
        "only against a baseline that was saved with --allow not-replayed.",
        no_verdict=True,
        ours=True,
        may_be_meant=True,
    ),
    Cause(
        "command-failed",
        "Mend the command; this says nothing about sharding. If it needs longer between two calls "
        "of JAX, raise --timeout.",
        no_verdict=True,
    ),
    Cause(
        "no-program",
        "Run the command so that it shards its work. Its Python must be 3.10 or later and read "
        "PYTHONPATH: so no -I, -E or -S, and no container or other host in between.",
        no_verdict=True,
    ),
    Cause(
        "not-measured",
        "An all-reduce needs two devices of one model; with a launcher, two nodes with one model.",
        no_verdict=True,
    ),
    Cause(
        "no-reference",
        "Make the arguments small enough for one device, and leave out what runs only on a mesh. "
        "If there is nothing of the kind, report the case to jaxcomm.",
        no_verdict=True,
        ours=True,
    ),
    Cause(
        "broken-case",
        "Mend the case; this says nothing about sharding. A case file defines fn, make_args, MESH, "
        "IN_SPECS and OUT_SPECS, and must work on one device.",
        no_verdict=True,
    ),
    Cause(
        "unsupported-jax",
        "This says nothing of your program, of JAX or of the machine. Upgrade jaxcomm. If it is "
        "the newest, please report this with the JSON report.",
        no_verdict=True,
        ours=True,
    ),
    Cause(
        "internal-error",
        "This is a bug in jaxcomm, or a release of JAX, Flax or Optax that it cannot work with. "
        "No device is at fault. Please report it with the JSON report.",
        symptom="could not run, as jaxcomm itself failed",
        no_verdict=True,
        ours=True,
    ),
    Cause(
        "interrupted",
        "Run again, with a longer --deadline if that ended it.",
        no_verdict=True,
    ),
)
_BY_ID = {cause.id: cause for cause in CAUSES}
_RANK = {cause.id: rank for rank, cause in enumerate(CAUSES)}


def of(cause: str | None) -> Cause:
    """Looks up a cause. None, or an id from a later release, gives one with default fields."""
    return _BY_ID.get(cause or "") or Cause(cause or "", "")


def finding(cause: str, summary: str, severity: Severity = "fail", **rest: Any) -> Finding:
    return Finding(cause, severity, summary, advice=_BY_ID[cause].advice, **rest)


def rank(cause: str) -> int:
    return _RANK.get(cause, len(_RANK))
