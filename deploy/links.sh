#!/bin/sh
# Makes one machine's links and hosts for a testbed, or removes them. It needs root, ip and ethtool.
# `xorfabric testbed` adds a line for each link at the end. Where a cable joins two routers, delete
# its line, and name the NIC in the router's file.
# shellcheck disable=SC2154,SC2317 # The lines that are added set the variables and call the functions.
set -eu

action=${1:-}
case $action in
  up | down) ;;
  *) echo "usage: $0 up|down" >&2 && exit 2 ;;
esac

# Brings a router's interface up. The machine's own kernel is to say nothing on it.
raise() {
  ip link set "$1" alias "$mark"
  if [ -d /proc/sys/net/ipv6 ]; then echo 1 >"/proc/sys/net/ipv6/conf/$1/disable_ipv6"; fi
  ip link set "$1" arp off up
}

# Another testbed has the same names, but another mark.
is_ours() {
  ip link show "$1" 2>/dev/null | grep -q "alias $mark\$"
}

# Under `down` it removes an interface, and fails to say that no more is to be done.
begin() {
  if [ "$action" = down ]; then
    if is_ours "$1"; then ip link delete "$1" || exit; fi
    return 1
  elif ip link show "$1" >/dev/null 2>&1; then
    echo "$0: $1 exists. A machine holds one testbed: run \`down\` of the one that made it" >&2 && exit 1
  fi
}

# A link between two routers of this machine: both its interfaces.
veth() {
  begin "$1" || return 0
  ip link add "$1" mtu "$fabric_mtu" type veth peer name "$2" mtu "$fabric_mtu"
  raise "$1"
  raise "$2"
}

# A link to another machine: its interface, its number, and the address of each machine. With one
# source port, all its frames take one path and keep their order.
tunnel() {
  begin "$1" || return 0
  ip link add "$1" mtu "$fabric_mtu" type vxlan id "$2" local "$3" remote "$4" \
    dstport 4789 srcport 49152 49153 nolearning
  raise "$1"
}

# A host: its router's interface, its namespace, its MAC, and its address and gateway in IPv4 and IPv6.
host() {
  if [ "$action" = down ] && is_ours "$1"; then
    ip link delete "$1"
    ip netns delete "$2"
  fi
  begin "$1" || return 0
  ip netns add "$2"
  ip link add "$1" mtu "$host_mtu" type veth peer name eth0 netns "$2" mtu "$host_mtu" address "$3"
  raise "$1"
  ip netns exec "$2" ethtool -K eth0 tx "$offload" >/dev/null
  ip netns exec "$2" sh -c "echo $ttl >/proc/sys/net/ipv4/ip_default_ttl"
  if [ "$tcp_ecn" = true ]; then ip netns exec "$2" sh -c "echo 1 >/proc/sys/net/ipv4/tcp_ecn"; fi
  ip -n "$2" link set lo up
  ip -n "$2" link set eth0 up
  ip -n "$2" address add "$4/32" dev eth0
  ip -n "$2" route add 198.18.0.0/15 via "$5" dev eth0 onlink
  if [ "$ipv6" = true ] && [ -d /proc/sys/net/ipv6 ]; then
    ip netns exec "$2" sh -c "echo $ttl >/proc/sys/net/ipv6/conf/eth0/hop_limit"
    ip -n "$2" address add "$6/128" dev eth0 nodad
    ip -n "$2" route add 2001:2::/48 via "$7" dev eth0 onlink
  fi
}

