"""What the emulation needs of a machine, and the remedy where each is missing."""

SANDBOX = "namespaces"
WITHOUT_LINUX = (
    "`vagrant up` in the checkout's vagrant/ makes a Linux machine. predict, report and analyze work anywhere."
)

FEATURES = {
    SANDBOX: (
        "Run it with sudo, or allow user namespaces: `sudo sysctl user.max_user_namespaces=15000`, and on "
        "Ubuntu `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. A container needs --privileged. "
        "Where none of that is allowed, `vagrant up` in the checkout's vagrant/ makes a machine."
    ),
    "veth links": "Load the module: `sudo modprobe veth`.",
    "HTB queues": "Load the module: `sudo modprobe sch_htb`. Fedora and RHEL have it in kernel-modules-extra.",
    "u32 filters": "Load the module: `sudo modprobe cls_u32`.",
    "packet sockets": "Load the module: `sudo modprobe af_packet`.",
    "TCP settings per host": "Use Linux 5.3 or newer, with /proc/sys writable in new namespaces.",
    "batch scheduling": "Start it under the normal CPU policy, not with `chrt --idle`.",
    "shells for Mininet's nodes": "Install bash, coreutils and grep, and mount /dev/pts.",
}
