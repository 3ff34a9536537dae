# shellcheck shell=bash
# PID 1 of user-mode-linux. scripts/in-uml copies it into the folder that holds the command and its output.

state=${0%/*}
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

prepare() {
    set -e
    mount -n -t proc proc /proc
    mount -n -t sysfs sysfs /sys
    mkdir -p /dev/pts /dev/shm
    mount -n -t devpts -o ptmxmode=666 devpts /dev/pts
    mount -n -t tmpfs tmpfs /dev/shm
    # Not over /tmp itself, where the checkout may be.
    mount -n -t tmpfs tmpfs "$state/tmp"
    ln -s /proc/self/fd /dev/fd
    ln -s fd/0 /dev/stdin
    ln -s fd/1 /dev/stdout
    ln -s fd/2 /dev/stderr

    # The kernel loads any other module on demand, through the same command.
    printf '#!/bin/sh\nexec %s/modprobe --config /dev/null --dirname %s "$@"\n' "$state" "$state" >/dev/load-module
    chmod +x /dev/load-module
    echo /dev/load-module >/proc/sys/kernel/modprobe
    /dev/load-module --all veth bridge cls_u32 sch_{htb,netem,prio,sfq,drr,fq,fq_codel,cake}
    /dev/load-module --all --quiet af_packet nf_tables nft_quota || true
}

(prepare) 2>>"$state/stderr"
# shellcheck disable=SC2181 # as a condition, the subshell would ignore `set -e`
if [ $? -eq 0 ]; then
    env -i /bin/bash "$state/command" </dev/null >>"$state/stdout" 2>>"$state/stderr"
    echo $? >"$state/status"
fi
sync
echo o >/proc/sysrq-trigger
sleep 10
