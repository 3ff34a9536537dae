"""The kernel's options. It starts from `allnoconfig`, so whatever is not named here is off."""

import hashlib

_REQUIRED = """
    64BIT BINFMT_ELF BINFMT_SCRIPT PRINTK TTY UNIX98_PTYS STDERR_CONSOLE NULL_CHAN
    UML_TIME_TRAVEL_SUPPORT HIGH_RES_TIMERS NO_HZ_IDLE POSIX_TIMERS
    MULTIUSER FUTEX EPOLL SIGNALFD TIMERFD EVENTFD SHMEM ADVISE_SYSCALLS MEMBARRIER FILE_LOCKING
    SYSVIPC NAMESPACES UTS_NS IPC_NS USER_NS PID_NS NET_NS
    HOSTFS PROC_FS PROC_PAGE_MONITOR VM_EVENT_COUNTERS SYSFS TMPFS DEVTMPFS DEVTMPFS_MOUNT
    NET UNIX PACKET INET INET_DIAG IP_ADVANCED_ROUTER IP_MULTIPLE_TABLES IP_ROUTE_MULTIPATH
    TCP_CONG_ADVANCED TCP_CONG_CUBIC TCP_CONG_BBR TCP_CONG_DCTCP
    BRIDGE NETDEVICES NET_CORE VETH
    NET_SCHED NET_CLS_U32 NET_SCH_HTB NET_SCH_TBF NET_SCH_PRIO NET_SCH_RED NET_SCH_SFQ NET_SCH_NETEM
    NET_SCH_DRR NET_SCH_FQ NET_SCH_FQ_CODEL NET_SCH_CAKE
    NETFILTER NETFILTER_ADVANCED NF_TABLES NF_TABLES_IPV4 NFT_QUOTA
"""
REQUIRED = tuple(_REQUIRED.split())
"""A source that cannot turn one of these on is refused."""

_WANTED = (
    # This lets `allnoconfig` turn off io_uring, block devices and more, which would only lengthen the build.
    "EXPERT",
    "NO_IOMEM",
    # A panic names its functions.
    "BUG",
    "KALLSYMS",
    "CC_OPTIMIZE_FOR_PERFORMANCE",
    "INIT_STACK_NONE",
    # Each of these exists only in some releases.
    "BASE_FULL",
    "MEMFD_CREATE",
    "PROC_SYSCTL",
    "SYSCTL",
)

FRAGMENT = "".join(f"CONFIG_{option}=y\n" for option in (*REQUIRED, *_WANTED))
DIGEST = hashlib.sha256(FRAGMENT.encode()).hexdigest()[:12]
"""Names the configuration in the cache, so that a changed one is built anew."""

ABOUT_OBJECTS = 663
"""How many files Linux 7.3 compiles with these options. Only the progress uses it."""
