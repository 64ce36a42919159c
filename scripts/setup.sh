#!/bin/sh
# The Makefile's set-up steps. Each does nothing if what it provides is already there.
#
#   setup.sh venv FOLDER          A virtual environment, on $PYTHON or the first Python that will do
#   setup.sh vulkan FOLDER        The Vulkan loader and a driver, as that environment's Lahar sees them
#   setup.sh test-packages MORE... The Debian packages that the quick tests use, and these
#   setup.sh conda FOLDER SPEC... Packages from conda-forge
#   setup.sh radv FOLDER          Mesa's AMD driver from Debian's backports, unpacked and not installed
set -eu

say() { echo "setup: $*" >&2; }
has() { command -v "$1" >/dev/null 2>&1; }

apt_install() {
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    if ! has apt-get || { [ -n "$sudo" ] && ! has sudo; }; then
        say "cannot install packages here; ask for your system's equivalent of: $*"
        return 1
    fi
    say "installing $*"
    # One broken third-party source fails the update, and need not stop the install.
    $sudo apt-get update -qq || true
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

find_python() {
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

make_venv() {
    if ! python=$(find_python); then
        say "Lahar needs Python 3.11 or newer. To name one, set PYTHON"
        [ -z "${PYTHON:-}" ] || exit 1
        apt_install python3.11-venv
        python=python3.11
    fi
    if ! "$python" -c 'import ensurepip, venv' 2>/dev/null; then
        say "$python cannot create virtual environments"
        apt_install "$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
    fi
    "$python" -m venv "$1"
}

ensure_vulkan() {
    if ! reason=$("$1/bin/lahar" devices 2>&1); then
        say "Vulkan is missing ($reason)"
        apt_install libvulkan1 mesa-vulkan-drivers
        "$1/bin/lahar" devices
    fi
}

ensure_test_packages() {
    has dpkg-query || return 0
    more=$*
    set --
    for package in $more graphviz mesa-vulkan-drivers vulkan-validationlayers; do
        dpkg-query -W -f '${Status}' $package 2>/dev/null | grep -q 'ok installed' ||
            set -- "$@" $package
    done
    [ $# = 0 ] || apt_install "$@" || say "the tests that need them will be skipped"
}

conda_create() {
    folder=$1
    shift
    for conda in micromamba mamba conda; do
        if has $conda; then
            rm -rf "$folder"
            $conda create -q -y -p "$PWD/$folder" --override-channels -c conda-forge "$@" >/dev/null
            return
        fi
    done
    say "$* come from conda-forge; install micromamba, mamba or conda first"
    exit 1
}

unpack_radv() {
    rm -rf "$1"
    mkdir -p "$1/lists/partial"
    cd "$1"
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    key=/usr/share/keyrings/debian-archive-keyring.gpg
    echo "deb [signed-by=$key] $mirror bookworm-backports main" >sources.list
    set -- apt-get -qq -oDir::Etc::sourcelist="$PWD/sources.list" -oDir::Etc::sourceparts=- \
        -oDir::State::lists="$PWD/lists" -oDir::Cache="$PWD" -oAPT::Sandbox::User="$(id -un)"
    "$@" update
    "$@" -t bookworm-backports download mesa-vulkan-drivers libdrm2 libdrm-amdgpu1
    for package in *.deb; do dpkg -x "$package" .; done
}

step=$1
shift
case $step in
venv) make_venv "$@" ;;
vulkan) ensure_vulkan "$@" ;;
test-packages) ensure_test_packages "$@" ;;
conda) conda_create "$@" ;;
radv) unpack_radv "$@" ;;
*) say "unknown step $step" && exit 2 ;;
esac
