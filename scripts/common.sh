# What scripts/test and scripts/bench share. They source it from the project's root.
# shellcheck shell=bash

# `ip` and others live here, and an ordinary user's PATH may lack it.
PATH=$PATH:/usr/sbin:/sbin:$PWD/target/peers/usr/bin:$PWD/target/peers/usr/sbin

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Takes pairs PROGRAM:PACKAGE, and installs the Debian package of each program that is missing.
need() {
  local pair packages=()
  for pair in "$@"; do
    command -v "${pair%%:*}" >/dev/null || packages+=("${pair#*:}")
  done
  need_packages "${packages[@]}"
}

# Installs those of these Debian packages that are missing.
need_packages() {
  local package missing=()
  for package in "$@"; do
    dpkg-query --show --showformat='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
      missing+=("$package")
  done
  [ ${#missing[@]} = 0 ] && return
  if ! command -v apt-get >/dev/null; then
    echo "Please install your system's packages for: ${missing[*]}" >&2
    return 1
  fi
  echo "Installing ${missing[*]}" >&2
  as_root apt-get update -qq
  # Without a prompt, iperf3 starts no service and tshark gets no extra rights.
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

# Unpacks the first of these Debian packages that exists into target/peers. Installing it would start a service.
unpack() {
  local package
  mkdir -p target/peers
  as_root apt-get update -qq
  for package in "$@"; do
    (cd target/peers && apt-get download -qq "$package" 2>/dev/null && dpkg --extract ./*.deb . && rm ./*.deb) && return
  done
  echo "Please install your system's package for $1" >&2
  return 1
}

# Installs what `xorfabric guest build` needs to make the guests' kernel.
need_kernel_tools() {
  need bc:bc bison:bison flex:flex gcc:gcc make:make xz:xz-utils
  compgen -G '/usr/src/linux-source-6.1[2-9]*.tar*' >/dev/null || need_packages linux-source-6.12
}

# Makes a virtual environment in target/python, with the development tools of pyproject.toml.
need_python_tools() {
  cmp --silent pyproject.toml target/python/pyproject.toml && target/python/bin/python -c '' && return
  python3 -c 'import ensurepip' 2>/dev/null || need_packages python3 python3-venv
  python3 -m venv --clear target/python
  target/python/bin/pip install --quiet 'pip>=25.1'
  target/python/bin/pip install --quiet --group dev
  cp pyproject.toml target/python/
}

# Runs cargo, which builds as the user and runs what it has built as root.
cargo_as_root() {
  if [ "$(id -u)" = 0 ]; then
    cargo "$@"
  else
    cargo --config "target.'cfg(unix)'.runner = ['sudo', '--preserve-env=CI,HTSIM_ROCE,HTSIM_UEC,HPCC_THIRD', 'env', 'PATH=$PATH', 'XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache}']" "$@"
  fi
}
