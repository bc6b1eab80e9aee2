"""What the driver's Xid events mean, after NVIDIA's Xid catalogue of October 2025."""

# The hardware is at fault, or must be reset before it is used again.
CAUSES = {
    **dict.fromkeys((79, 143), "gpu-lost"),
    **dict.fromkeys((48, 64, 94, 95, 140, 171, 172), "ecc-error"),
    74: "nvlink-error",
    167: "pcie-error",
    **dict.fromkeys(
        (46, 61, 62, 109, 110, 119, 120, 136, 151, 155, 156, 158, 169), "gpu-needs-reset"
    ),
}
# Blackwell's NVLink. Each of these stands for both harmless and fatal errors.
OF_NVLINK = range(144, 151)
# A program did something illegal, which says nothing of the card.
OF_A_PROGRAM = (13, 31)
# The catalogue's action is to ignore them, or they only report a state or follow another.
HARMLESS = frozenset(
    {14, 37, 38, 43, 44, 45, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157}
    | {160, 161, 162, 163, 164}
)
RECOVERY_ACTION = 154  # it says whether the driver now wants a reset
