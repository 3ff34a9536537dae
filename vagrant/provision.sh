#!/usr/bin/env bash
# Install the testbed for every user of a Debian or Ubuntu machine, with or without Vagrant.
# Run again, it changes only what is missing or out of date.
#
# Usage: sudo vagrant/provision.sh [CHECKOUT]
set -euo pipefail
umask 022

checkout=${1:-$(dirname "${BASH_SOURCE[0]}")/..}
prefix=/opt/allreduce-testbed
command=/usr/local/bin/testbed
modules_file=/etc/modules-load.d/allreduce-testbed.conf
modules=(veth cls_u32 sch_{htb,netem,prio,sfq,drr,fq,fq_codel,cake})
# All that the wheel is built from.
sources=(pyproject.toml README.md scripts/constraints.txt testbed policies scenarios topologies)
changed=false

fail() {
    echo "error: $*" >&2
    exit 2
}

change() {
    changed=true
    echo "$*"
}

install_packages() {
    local package missing=()
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    for package in "$@"; do
        [ "$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    change "Installing ${missing[*]}."
    "${apt[@]}" update || true # one broken source need not be the one that has the packages
    "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" </dev/null >/dev/null
}

# Sets $python.
install_python() {
    python=/usr/bin/python3
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' && return
    python=/usr/bin/python3.11 # Ubuntu 22.04 has it beside its own
    install_packages python3.11 python3.11-venv ||
        fail "this release has no Python 3.11. Use Debian 12, Ubuntu 22.04 or anything newer."
}

install_modules() {
    local module present=()
    # A chroot or a container runs on a kernel that is not its own.
    if ischroot || [ ! -d "/lib/modules/$(uname -r)" ]; then
        echo "The running kernel is not this system's, so no module is loaded."
        return
    fi
    if ! modprobe --all --quiet "${modules[@]}" && grep --quiet '^ID=ubuntu' /etc/os-release; then
        install_packages "linux-modules-extra-$(uname -r)" || true
    fi
    for module in "${modules[@]}"; do
        if modprobe --quiet "$module"; then
            present+=("$module")
        else
            echo "This kernel lacks $module. \`testbed doctor\` says what needs it."
        fi
    done
    printf '%s\n' "${present[@]}" | cmp --silent - "$modules_file" && return
    change "Writing $modules_file."
    mkdir -p "${modules_file%/*}"
    printf '%s\n' "${present[@]}" >"$modules_file"
}

install_testbed() {
    local wanted
    wanted=$(
        "$python" --version
        find "${sources[@]}" -name __pycache__ -prune -o -type f -print0 | LC_ALL=C sort --zero-terminated |
            xargs --null sha256sum | sha256sum
    )
    [ -x "$prefix/bin/testbed" ] && [ "$(cat "$prefix/installed" 2>/dev/null)" = "$wanted" ] && return
    change "Installing the testbed into $prefix. torch is a large download."
    rm -f "$prefix/installed"
    "$prefix/bin/python" -m pip --version >/dev/null 2>&1 || "$python" -m venv --clear "$prefix"
    # /tmp may be in memory, and too small for torch.
    TMPDIR=/var/tmp "$prefix/bin/python" -m pip install --quiet --no-cache-dir --constraint scripts/constraints.txt .
    echo "$wanted" >"$prefix/installed"
}

install_command() {
    [ "$(readlink "$command")" = "$prefix/bin/testbed" ] && return
    [ ! -e "$command" ] || fail "$command is another program. Move it away, or use $prefix/bin/testbed."
    change "Linking $command."
    ln --symbolic --force "$prefix/bin/testbed" "$command"
}

# Under sudo it goes into the caller's cache, which in Vagrant's machine is that of the user vagrant.
install_kernel() {
    [ "$(uname -m)" = x86_64 ] || return 0
    [ "$("$prefix/bin/python" -P -m testbed.backends.kernel)" != built ] || return 0
    install_packages gcc libc6-dev make flex bison bc xz-utils bzip2 || true # the build names what is missing
    change "Building the kernel of the virtual clock. This takes about five minutes on two cores."
    "$prefix/bin/testbed" kernel </dev/null || {
        [ $? -ne 130 ] || exit 130
        echo "Runs use the real clock until \`testbed kernel\` succeeds."
    }
}

[ "$(id -u)" -eq 0 ] || fail "this needs root: sudo $0. scripts/run needs none."
command -v apt-get >/dev/null || fail "this needs Debian or Ubuntu. Elsewhere, use scripts/run."
[ -f "$checkout/scripts/constraints.txt" ] || fail "$checkout is no checkout of the testbed. Usage: $0 [CHECKOUT]"
# Making the environment empties the folder, and a checkout may well have been cloned there.
[ -e "$prefix/pyvenv.cfg" ] || [ -z "$(ls -A "$prefix" 2>/dev/null)" ] ||
    fail "$prefix holds other files, and the testbed is installed there. Nothing was changed. Move them away."
cd "$checkout"
export PATH=$PATH:/usr/sbin:/sbin

# ip, tc and ping are for shells on the emulated hosts.
install_packages ca-certificates python3 python3-venv kmod iproute2 iputils-ping
install_python
install_modules
install_testbed
install_command
install_kernel
if $changed; then echo "Done. \`testbed doctor\` checks this machine."; else echo "Nothing to change."; fi
