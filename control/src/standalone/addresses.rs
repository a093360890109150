//! A router file's addresses, routes and neighbours.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use xorfabric_proto::ip_table::{IpPort, NextHop};
use xorfabric_proto::wire::ethernet::{self, Mac};
use xorfabric_proto::wire::ip;
use xorfabric_proto::{Invalid, PortId};

use super::file::{List, RouterFile};

const MOST_NEXT_HOPS: usize = 256;

/// Returns each item of the list at `key`, together with the item's own key.
fn items<'a>(key: &str, list: &'a List<String>) -> Result<Vec<(String, &'a str)>, Invalid> {
    match &list.0[..] {
        [] => Err(Invalid::new(key, "the list is empty", "give an address")),
        [only] => Ok(vec![(key.into(), only.trim())]),
        all => Ok((0..).zip(all).map(|(i, text)| (format!("{key}[{i}]"), text.trim())).collect()),
    }
}

fn host(key: &str, text: &str) -> Result<IpAddr, Invalid> {
    let remedy = "write, for example, \"198.18.0.2\" or \"2001:2::2\", without a prefix length";
    match text.trim().parse() {
        Ok(address) if ip::is_one_host(address) => Ok(address),
        Ok(_) => Err(Invalid::new(key, format!("no single host can have {text}"), remedy)),
        Err(_) => Err(Invalid::new(key, format!("`{text}` is not an IP address"), remedy)),
    }
}

/// Parses an address with a prefix length. The examples in an error end in the number `host`.
fn prefix(key: &str, text: &str, host: u8) -> Result<IpNet, Invalid> {
    // The standard library refuses leading zeros, which some programs read as octal.
    let parsed = text
        .trim()
        .split_once('/')
        .and_then(|(address, len)| IpNet::new(address.parse().ok()?, len.parse().ok()?).ok());
    parsed.ok_or_else(|| {
        let cause = format!("`{text}` is not an address with a prefix length");
        Invalid::new(
            key,
            cause,
            format!("write, for example, \"198.18.0.{host}/24\" or \"2001:2::{host}/64\""),
        )
    })
}

/// Returns whether `address` is the first or last of an IPv4 `network`, which no host has.
fn stands_for(network: &IpNet, address: IpAddr) -> bool {
    let is_an_end = [network.network(), network.broadcast()].contains(&address);
    address.is_ipv4() && network.prefix_len() < 31 && is_an_end
}

/// Returns the addresses of each port.
pub(super) fn of_ports(file: &RouterFile) -> Result<Vec<Vec<IpNet>>, Invalid> {
    let mut all: Vec<Vec<IpNet>> = Vec::new();
    for (index, port) in file.port.iter().enumerate() {
        let mut own = Vec::new();
        for (key, text) in items(&format!("port[{index}].address"), &port.address)? {
            let address = prefix(&key, text, 1)?;
            host(&key, &address.addr().to_string())?;
            if stands_for(&address, address.addr()) {
                let cause = format!("{} stands for its whole network", address.addr());
                return Err(Invalid::new(key, cause, "give the router's own address in it"));
            }
            let clashes = |other: &IpNet| {
                let is_on_every_link =
                    address.addr().is_ipv6() && ip::is_link_local(address.addr());
                !is_on_every_link
                    && (other.trunc() == address.trunc() || other.addr() == address.addr())
            };
            if let Some(other) = all.iter().position(|theirs| theirs.iter().any(clashes)) {
                let cause =
                    format!("{} has {address} or its network too", file.port[other].interface);
                return Err(Invalid::new(key, cause, "give each port a network of its own"));
            }
            own.push(address);
        }
        all.push(own);
    }
    Ok(all)
}

/// Returns the port and address of the neighbour whose address is `text`. The port is the `interface` of `entry` if
/// that is given, or else the port whose network contains the address.
fn next_hop(
    file: &RouterFile,
    ports: &[IpPort],
    (key, text): (&str, &str),
    (entry, interface): (&str, Option<&str>),
) -> Result<NextHop, Invalid> {
    let address = host(key, text)?;
    let networks =
        || (0..).zip(ports).flat_map(|(i, port)| port.addresses.iter().map(move |a| (i, a)));
    let is_link_local = address.is_ipv6() && ip::is_link_local(address);
    let port = match interface {
        Some(name) => file.interfaces().position(|known| known == name).ok_or_else(|| {
            let known: Vec<_> = file.interfaces().collect();
            Invalid::unknown(format!("{entry}.interface"), "port", name, &known)
        })?,
        None if is_link_local => {
            let cause = format!("{address} could be on any link");
            return Err(Invalid::new(key, cause, "add `interface = \"…\"`"));
        }
        None => (networks().filter(|(_, network)| network.contains(&address)))
            .max_by_key(|(_, network)| network.prefix_len())
            .map(|(port, _)| port)
            .ok_or_else(|| {
                let cause = format!("{address} is in the network of no port");
                Invalid::new(key, cause, "give a neighbour's address, or name its `interface`")
            })?,
    };
    let is_own =
        |(at, own): (usize, &IpNet)| own.addr() == address && (at == port || !is_link_local);
    if networks().any(is_own) {
        let cause = format!("{address} is this router's own address");
        return Err(Invalid::new(key, cause, "give a neighbour's"));
    } else if networks().any(|(_, network)| stands_for(network, address)) {
        let cause = format!("{address} stands for its whole network");
        return Err(Invalid::new(key, cause, "give a neighbour's address in it"));
    } else if address.is_ipv4() && !networks().any(|(_, own)| own.addr().is_ipv4()) {
        let cause = "the router has no IPv4 address from which to ask for it";
        return Err(Invalid::new(key, cause, "give a port one"));
    }
    Ok((PortId::new(port), address))
}

/// Returns the static routes. Several entries for one prefix add up to its ECMP next hops.
pub(super) fn routes(
    file: &RouterFile,
    ports: &[IpPort],
) -> Result<Vec<(IpNet, Vec<NextHop>)>, Invalid> {
    let mut routes = BTreeMap::<_, BTreeSet<_>>::new();
    for (index, route) in file.route.iter().enumerate() {
        let (entry, interface) = (format!("route[{index}]"), route.interface.as_deref());
        for (key, text) in items(&format!("{entry}.via"), &route.via)? {
            let hop = next_hop(file, ports, (&key, text), (&entry, interface))?;
            let to = destination(&format!("{entry}.to"), &route.to, hop.1, ports)?;
            let hops = routes.entry(to).or_default();
            hops.insert(hop);
            if to.addr().is_ipv4() != hop.1.is_ipv4() {
                let cause = format!("{} and {to} are of different versions of IP", hop.1);
                return Err(Invalid::new(key, cause, "give a next hop of the route's version"));
            } else if hops.len() > MOST_NEXT_HOPS {
                let cause = format!("{to} has too many next hops");
                return Err(Invalid::new(key, cause, format!("give at most {MOST_NEXT_HOPS}")));
            }
        }
    }
    Ok(routes.into_iter().map(|(to, hops)| (to, hops.into_iter().collect())).collect())
}

fn destination(key: &str, text: &str, via: IpAddr, ports: &[IpPort]) -> Result<IpNet, Invalid> {
    let to = match text.trim() {
        "default" => IpNet::new_assert(via, 0).trunc(),
        text => text.parse::<IpAddr>().map(IpNet::from).or_else(|_| prefix(key, text, 0))?,
    };
    let mut own = ports.iter().flat_map(|port| &port.addresses);
    let (cause, remedy) = if to != to.trunc() {
        (
            format!("{to} has bits set beyond its prefix"),
            format!("did you mean \"{}\"?", to.trunc()),
        )
    } else if own.any(|own| own.trunc() == to || IpNet::from(own.addr()) == to) {
        (format!("{to} is a port's own"), "leave the route out".into())
    } else if to.addr().is_multicast() {
        (format!("{to} is for multicast, which is not routed"), "leave the route out".into())
    } else {
        return Ok(to);
    };
    Err(Invalid::new(key, cause, remedy))
}

pub(super) fn neighbors(
    file: &RouterFile,
    ports: &[IpPort],
) -> Result<Vec<(NextHop, Mac)>, Invalid> {
    let mut neighbors = BTreeMap::new();
    for (index, neighbor) in file.neighbor.iter().enumerate() {
        let entry = format!("neighbor[{index}]");
        let (key, interface) = (format!("{entry}.address"), neighbor.interface.as_deref());
        let hop = next_hop(file, ports, (&key, &neighbor.address), (&entry, interface))?;
        let mac = mac(&neighbor.mac).ok_or_else(|| {
            let cause = format!("`{}` is not the MAC of one station", neighbor.mac);
            Invalid::new(format!("{entry}.mac"), cause, "write, for example, \"02:00:00:00:00:02\"")
        })?;
        if neighbors.insert(hop, mac).is_some_and(|other| other != mac) {
            let cause = format!("{} has another MAC further up", hop.1);
            return Err(Invalid::new(key, cause, "remove one of the two entries"));
        }
    }
    Ok(neighbors.into_iter().collect())
}

fn mac(text: &str) -> Option<Mac> {
    let byte = |digits: &str| {
        let is_hex = digits.len() <= 2 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        u8::from_str_radix(digits, 16).ok().filter(|_| is_hex)
    };
    let bytes: Vec<_> = text.trim().split([':', '-']).map(byte).collect::<Option<_>>()?;
    bytes.try_into().ok().filter(|&mac| !ethernet::is_group(mac))
}
